"""Table 1: VGG16 trained by nine methods on three data sets, and how flat each result is."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import attrs
import pandas as pd
import torch
import torch.nn.functional as F

from sgd_bounds.experiments.design import NetworkDesign, Profile, override
from sgd_bounds.experiments.rows import Row, require_bounded, resumable, row
from sgd_bounds.measure import hessian_trace, perturbed_losses
from sgd_bounds.results.checkpoint import Checkpoint
from sgd_bounds.results.experiment import Experiment
from sgd_bounds.settings import FLAG, choice, count, optional, setting, several
from sgd_bounds.training.loop import Learner, seconds_per_example
from sgd_bounds.training.methods import Regularized, RegularizedLearner
from sgd_bounds.training.recipe import Sample

NOISE_GRID = [0.0, 0.003, 0.01, 0.03]
ROWS: dict[str, tuple[str, dict[str, Any]]] = {  # the talk's label for each row, and its settings
    "erm": ("ERM", {}),
    "dropout": ("Dropout", {}),
    "label_smoothing": ("Label smoothing", {"method": "label_smoothing"}),
    "flooding": ("Flooding", {"method": "flooding"}),
    "mixup": ("MixUp", {"method": "mixup"}),
    "adversarial": ("Adversarial training", {"method": "adversarial"}),
    "amp": ("AMP", {"method": "amp"}),
    "gmp3": ("GMP³", {"method": "gmp", "k": 3}),
    "gmp10": ("GMP¹⁰", {"method": "gmp", "k": 10}),
}
_OWN = {  # a method's settings stay out of the other rows, so that changing one retrains only its own
    "dropout": ["dropout"],
    "label_smoothing": ["smoothing"],
    "flooding": ["flood"],
    "mixup": ["alpha"],
    "adversarial": ["epsilon"],
    "amp": ["amp_radius", "amp_lr"],
    "gmp3": ["rho", "sigma"],
    "gmp10": ["rho", "sigma"],
}
_STRENGTHS = ("dropout", "smoothing", "flood", "alpha", "epsilon", "amp_radius", "sigma")
_TUNED = {  # the best candidates of the experiment `tuning` at laptop scale, as Chapter 10 checks
    "svhn": (0.01, 0.4, 0.02, 1.0, 4 / 255, 0.005, 0.03),
    "cifar10": (0.01, 0.2, 0.2, 0.3, 1 / 255, 0.005, 0.003),
    "cifar100": (0.01, 0.4, 0.02, 0.1, 1 / 255, 0.005, 0.01),
}


@attrs.frozen(kw_only=True)
class Cell(Regularized):
    sample_size: int = setting(1000, count(4, 10**5), "Training examples for the Hessian trace and the flatness.")
    held_out: bool = setting(False, FLAG, "Score on n further training images, and leave the test images alone.")

    def miniature(self) -> Self:
        # Thirteen BatchNorm layers amplify rounding so fast that only a few short steps are reproducible.
        return self.shrunk(sample_size=12, n=16, epochs=4, lr=self.lr / 100, width=2)

    def check_data(self) -> None:
        self.require_examples(1 + self.held_out)


def measure(run: Cell, device: torch.device, checkpoint: Checkpoint) -> pd.DataFrame:
    train, *spare = run.samples("train", device, size=run.n, count=1 + run.held_out)
    unseen = {"held_out": spare[0]} if spare else {"test": run.samples("test", device, size=run.test_size)[0]}
    learner = RegularizedLearner(run, train)

    def epoch(number: int) -> Iterator[Row]:
        step = (number + 1) * run.steps_per_epoch
        yield row("objective", step, require_bounded(torch.stack(list(learner.epoch(number))), step).mean())

    return resumable([learner], checkpoint, epoch, _final(learner, {"train": train} | unseen, run))


def _final(learner: Learner, samples: dict[str, Sample], run: Cell) -> Iterator[Row]:
    for part, sample in samples.items():
        losses, right = learner.evaluate(sample.inputs, sample.labels)
        yield row("loss", run.steps, require_bounded(losses, run.steps).double().mean(), part=part)
        yield row("accuracy", run.steps, right.double().mean(), part=part)
    if not run.held_out:
        problem = learner.model, F.cross_entropy, learner.sample.first(run.sample_size)
        yield row("hessian_trace", run.steps, hessian_trace(*problem, draws=8, seed=run.stream("trace")).value)
        for s, loss in perturbed_losses(*problem, sigmas=NOISE_GRID, draws=4, seed=run.stream("flatness")).loss.items():
            yield row("perturbed_loss", run.steps, loss, part="train", s=s)


def seconds(run: Cell, device: torch.device) -> float:
    plain = attrs.evolve(run, method="erm")
    measuring = (run.n + run.test_size) / 3 + 25 * run.sample_size
    training = run.n * run.epochs * seconds_per_example(run, device, RegularizedLearner)
    return training + measuring * seconds_per_example(plain, device, RegularizedLearner)


def _profile(sizes: tuple[int, int, int], tuned: bool = False, **scale: Any) -> Profile:
    recipe = {"model": "vgg16", "lr": 0.1, "batch_size": 50, "momentum": 0.9, "weight_decay": 1e-4, "max_norm": 50}
    recipe |= {"schedule": "steps", "dropout": 0.1}
    augmentation = {"svhn": (2, False), "cifar10": (4, True), "cifar100": (4, True)}
    strengths = {dataset: dict(zip(_STRENGTHS, x, strict=True)) for dataset, x in _TUNED.items() if tuned}
    return {
        dataset: recipe | {"n": n, "crop": crop, "flip": flip} | scale | strengths.get(dataset, {})
        for n, (dataset, (crop, flip)) in zip(sizes, augmentation.items(), strict=True)
    }


@attrs.frozen(kw_only=True, slots=False)
class Perturbation(NetworkDesign):
    name = "perturbation"
    experiment = Experiment("perturbation", Cell, measure, seconds)
    profiles: ClassVar[dict[str, Profile]] = {
        "quick": _profile(
            (50, 50, 50), synthetic=True, width=2, head=16, epochs=2, seeds=2, sample_size=8, test_size=50
        ),
        # At the published rate, or with augmentation, so short a run never fits its training set, and a regularizer has
        # nothing to prevent. The rate is the one of 0.1 and 0.02 that gave ERM the lower training loss on CIFAR-10.
        "laptop": _profile(
            (5000, 5000, 5000), tuned=True, width=8, head=512, epochs=20, seeds=3, lr=0.02, crop=0, flip=False
        ),
        "paper": _profile((73_257, 50_000, 50_000), width=64, head=4096, epochs=200, seeds=10, test_size=26_032),
    }

    datasets: tuple[str, ...] = setting(
        ("cifar10", "cifar100", "svhn"), several(choice("svhn", "cifar10", "cifar100")), "The data sets."
    )
    methods: tuple[str, ...] | None = setting(None, optional(several(choice(*ROWS))), "Rows to set beside ERM.")
    seeds: int | None = setting(None, optional(count(1, 1000)), "Independent repetitions of each cell.")
    width: int | None = override(Cell, "width", "Filters in the first convolution; VGG16 has 64.")
    momentum: float | None = override(Cell, "momentum")
    weight_decay: float | None = override(Cell, "weight_decay")
    max_norm: float | None = override(Cell, "max_norm")
    schedule: str | None = override(Cell, "schedule")
    crop: int | None = override(Cell, "crop")
    flip: bool | None = override(Cell, "flip")
    label_noise: float | None = override(Cell, "label_noise")
    dropout: float | None = override(Cell, "dropout", "Dropout: the rate after every hidden ReLU.")
    smoothing: float | None = override(Cell, "smoothing")
    flood: float | None = override(Cell, "flood")
    alpha: float | None = override(Cell, "alpha")
    epsilon: float | None = override(Cell, "epsilon")
    amp_radius: float | None = override(Cell, "amp_radius")
    amp_lr: float | None = override(Cell, "amp_lr")
    rho: float | None = override(Cell, "rho")
    sigma: float | None = override(Cell, "sigma")
    sample_size: int | None = override(Cell, "sample_size")

    def points(self) -> list[tuple[dict[str, Any], list[Any]]]:
        points = []
        for dataset, values in self.recipes().items():
            for name, (label, _) in ROWS.items():
                if name == "erm" or name in (self.methods or ROWS):
                    runs = self.repeats(settings_of(name, values), values["seeds"])
                    points.append(({"dataset": dataset, "method": label}, runs))
        return points


def settings_of(name: str, values: dict[str, Any]) -> dict[str, Any]:
    """What the row `name` takes from a recipe."""
    others = {setting for own in _OWN.values() for setting in own} - set(_OWN.get(name, []))
    return {key: value for key, value in values.items() if key not in others} | ROWS[name][1]
