"""The strength of each method in Table 1: three candidates, one run each, scored on held-out training images."""

from typing import Any, ClassVar

import attrs

from sgd_bounds.experiments.design import Profile
from sgd_bounds.experiments.perturbation import ROWS, Cell, Perturbation, measure, seconds, settings_of
from sgd_bounds.results.experiment import Experiment

# The published value comes first. The others are weaker where it keeps a narrow network from fitting its training set.
CANDIDATES = {
    "dropout": ("dropout", (0.1, 0.03, 0.01)),
    "label_smoothing": ("smoothing", (0.2, 0.1, 0.4)),
    "flooding": ("flood", (0.02, 0.2, 0.6)),
    "mixup": ("alpha", (1.0, 0.3, 0.1)),
    "adversarial": ("epsilon", (1 / 255, 4 / 255, 16 / 255)),
    "amp": ("amp_radius", (0.1, 0.02, 0.005)),
    "gmp3": ("sigma", (0.03, 0.01, 0.003)),
}
_LAST = 999  # repetitions count down from here and the table's count up, so a candidate's luck does not carry over


@attrs.frozen(kw_only=True, slots=False)
class Tuning(Perturbation):
    name = "tuning"
    experiment = Experiment("tuning", Cell, measure, seconds)
    profiles: ClassVar[dict[str, Profile]] = {
        name: {
            dataset: values | {"seeds": 1, "n": values["n"] // 2 if name == "paper" else values["n"]}
            for dataset, values in profile.items()
        }
        for name, profile in Perturbation.profiles.items()
    }

    def points(self) -> list[tuple[dict[str, Any], list[Any]]]:
        wanted = {name.replace("gmp10", "gmp3") for name in self.methods or ROWS}  # as in the talk, the two share σ
        points = []
        for dataset, values in self.recipes().items():
            for name, (strength, candidates) in CANDIDATES.items():
                given = getattr(self, strength)  # a strength that is set is its method's only candidate
                for value in (candidates if given is None else [given]) if name in wanted else ():
                    own = settings_of(name, values | {strength: value, "held_out": True})
                    runs = [self.run(own, replicate=_LAST - i) for i in range(values["seeds"])]
                    points.append(({"dataset": dataset, "method": name, "value": value}, runs))
        return points
