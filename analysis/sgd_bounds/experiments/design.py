"""What a chapter and `sgd-bounds run` both start from: a profile, and any settings that override it."""

from typing import Any, ClassVar

import attrs

from sgd_bounds.results.experiment import Experiment
from sgd_bounds.settings import SEED, SettingError, choice, optional, setting
from sgd_bounds.training.recipe import Recipe

Profile = dict[str, dict[str, Any]]  # for each data set, the settings of its runs and the grids over them


@attrs.frozen(kw_only=True, slots=False)
class Design:
    """A set of runs. A setting left at None takes the profile's value, which may differ between data sets."""

    name: ClassVar[str]
    experiment: ClassVar[Experiment]
    profiles: ClassVar[dict[str, Profile]]

    profile: str = setting("laptop", choice("quick", "laptop", "paper"), "The scale: quick, laptop or paper.")
    seed: int = setting(0, SEED, "Seed of all random draws.")

    def __attrs_post_init__(self) -> None:
        self.runs()  # refuse a bad combination of settings before any work

    def points(self) -> list[tuple[dict[str, Any], list[Any]]]:
        """Each point of the chapter's figures: its labels, and its runs."""
        raise NotImplementedError

    def runs(self) -> list[Any]:
        """Every point gets its first run before any gets its second, so a sweep cut short is still of use."""
        return sorted(dict.fromkeys(run for _, runs in self.points() for run in runs), key=lambda run: run.replicate)

    def repeats(self, values: dict[str, Any], count: int, **changes: Any) -> list[Any]:
        return [self.run(values, replicate=i, **changes) for i in range(count)]

    def command(self) -> str:
        """The command that measures these runs."""
        words = ["sgd-bounds", "run", self.name, "--profile", self.profile]
        own = next(cls for cls in type(self).__mro__ if "name" in vars(cls))  # a chapter adds parameters of its own
        for field in attrs.fields(own):
            if field.name != "profile" and (value := getattr(self, field.name)) != field.default:
                words += ["--set", f"{field.name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"]
        return " ".join(words)

    def recipes(self) -> Profile:
        """The profile with the overrides applied. One that starts with a data set's name applies to that set alone."""
        given = {name: value for name, value in attrs.asdict(self, recurse=False).items() if value is not None}
        recipes = {}
        for dataset, values in self.profiles[self.profile].items():
            own = {name.removeprefix(f"{dataset}_"): x for name, x in given.items() if name.startswith(f"{dataset}_")}
            if dataset in given.get("datasets", [dataset]):
                recipes[dataset] = {"dataset": dataset} | values | given | own
            elif own:
                raise SettingError(f"{dataset}_{next(iter(own))} would have no effect: {dataset} is not in datasets.")
        return recipes

    def run(self, values: dict[str, Any], **changes: Any) -> Any:
        """One run from those of `values` that are settings of a run."""
        names = attrs.fields_dict(self.experiment.settings)
        return self.experiment.settings(**{name: x for name, x in values.items() if name in names} | changes)


def override(settings: type, name: str, doc: str | None = None) -> Any:
    """A field of a design that, unless it is None, replaces the setting `name` of its runs."""
    metadata = attrs.fields_dict(settings)[name].metadata
    return setting(None, optional(metadata["kind"]), doc or metadata["doc"])


@attrs.frozen(kw_only=True, slots=False)
class NetworkDesign(Design):
    """A design whose runs are the talk's networks, with the settings that all of those have."""

    n: int | None = override(Recipe, "n")
    epochs: int | None = override(Recipe, "epochs")
    lr: float | None = override(Recipe, "lr")
    batch_size: int | None = override(Recipe, "batch_size")
    head: int | None = override(Recipe, "head")
    test_size: int | None = override(Recipe, "test_size")
    synthetic: bool | None = override(Recipe, "synthetic")
