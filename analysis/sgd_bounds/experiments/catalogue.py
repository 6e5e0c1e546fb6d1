"""The experiments that `sgd-bounds run` knows, by name."""

from sgd_bounds.experiments.clipping import Clipping
from sgd_bounds.experiments.deep_networks import DeepNetworks
from sgd_bounds.experiments.design import Design
from sgd_bounds.experiments.double_descent import DoubleDescent
from sgd_bounds.experiments.error_bounds import ErrorBounds
from sgd_bounds.experiments.perturbation import Perturbation
from sgd_bounds.experiments.prediction import Prediction
from sgd_bounds.experiments.supersamples import Supersamples
from sgd_bounds.experiments.tuning import Tuning
from sgd_bounds.settings import SettingError, build

DESIGNS: dict[str, type[Design]] = {
    design.name: design
    for design in (DeepNetworks, DoubleDescent, Clipping, Tuning, Perturbation, ErrorBounds, Prediction, Supersamples)
}


def design(name: str, profile: str, assignments: list[str]) -> Design:
    """The design called `name`, with each `name=value` of `assignments` applied."""
    cls = DESIGNS.get(name.strip().lower().replace("-", "_"))
    if cls is None:
        raise SettingError(f"There is no experiment {name!r}. The experiments are: {', '.join(DESIGNS)}.")
    values = {"profile": profile}
    for assignment in assignments:
        setting, equals, value = assignment.partition("=")
        if not equals:
            raise SettingError(f"--set takes name=value; got {assignment!r}.")
        values[setting.strip()] = value
    return build(cls, values)
