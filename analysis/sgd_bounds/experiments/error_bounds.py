"""Twins of a network built for a low error bound, beside the same network with its filters left as they were drawn.

The architecture and the settings were chosen on training images alone, with seeds that no profile uses.
"""

from collections.abc import Iterator
from typing import Any, Self

import attrs
import pandas as pd
import torch
from torch import Tensor, nn

from sgd_bounds.experiments.design import Design, override
from sgd_bounds.experiments.rows import Row, layer_spreads, perturbed, require_bounded, resumable, row
from sgd_bounds.measure.loss import flat
from sgd_bounds.results.checkpoint import Checkpoint
from sgd_bounds.results.experiment import Experiment
from sgd_bounds.settings import FLAG, choice, count, optional, setting, several
from sgd_bounds.training import data
from sgd_bounds.training.loop import Learner, seconds_per_example
from sgd_bounds.training.pooled import Annealed, Pooled, upright, whitened
from sgd_bounds.training.recipe import Recipe

NOISE_GRID = [0.0, 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0]  # features have unit length, so s is the noise on each logit


@attrs.frozen(kw_only=True)
class PooledPair(Recipe):
    model: str = setting("pooled", choice("pooled"), "One convolution, wide pooling and a linear head.")
    fixed: bool = setting(False, FLAG, "Leave the filters at their random initial values.")
    sample_size: int = setting(5000, count(4, 10**5), "Training examples for the perturbed error.")

    def _build(self) -> nn.Module:
        channels = 1 if self.dataset == "mnist" else 3
        return Pooled(channels, data.SOURCES[self.dataset].classes, width=self.width, fixed=self.fixed)

    def prepared(self, images: Tensor) -> Tensor:
        for part in images.split(250):
            part.copy_(upright(part) if self.dataset == "mnist" else whitened(part))
        return images

    def miniature(self) -> Self:
        return self.shrunk(sample_size=24, epochs=2)

    def check_data(self) -> None:
        self.require_examples(2)


def measure(run: PooledPair, device: torch.device, checkpoint: Checkpoint) -> pd.DataFrame:
    twins: list[Learner] = [Annealed(run, sample) for sample in run.samples("train", device, size=run.n, count=2)]
    return resumable(twins, checkpoint, lambda epoch: _epoch(twins, epoch, run), _final(twins, run))


def _epoch(twins: list[Learner], epoch: int, run: PooledPair) -> list[Row]:
    """V_t is here the variance of the whole update over `lr`², so that the path's bound covers momentum."""

    def apart() -> Tensor:
        return (flat(twins[0].weights) - flat(twins[1].weights)).detach().double()

    before, step, variances = apart(), (epoch + 1) * run.steps_per_epoch, []
    for losses in zip(*(twin.epoch(epoch) for twin in twins), strict=True):
        require_bounded(torch.cat(losses), step)
        variances.append(((now := apart()) - before).square().sum() / 2)
        before = now
    return [row("V_sum", step, sum(variances) / run.lr**2)]


def _final(twins: list[Learner], run: PooledPair) -> Iterator[Row]:
    device = twins[0].device
    (test,) = run.samples("test", device, size=run.test_size)
    yield from layer_spreads(twins)
    for (name, end), start in zip(twins[0].model.named_parameters(), run.network(device).parameters(), strict=True):
        yield row("layer_travel", run.steps, ((end - start).norm() / start.norm()).detach(), part=name)
    for twin, learner in enumerate(twins):
        for part, examples in [("train", learner.sample.first(run.sample_size)), ("test", test[:2])]:
            seed = run.stream("noise", twin, part)
            yield from perturbed(learner, examples, twin, part, sigmas=NOISE_GRID, draws=1, seed=seed)


def seconds(run: PooledPair, device: torch.device) -> float:
    evaluated = (min(run.sample_size, run.n) + run.test_size) * 2 * len(NOISE_GRID)
    return 2 * (run.n * run.epochs + evaluated / 3) * seconds_per_example(run, device, Annealed)


_SHARED = {"width": 32, "batch_size": 125, "momentum": 0.9, "pairs": 4}
_MNIST = _SHARED | {"n": 30_000, "epochs": 3, "lr": 3.0, "fixed_lr": 8.0, "sample_size": 10_000, "test_size": 5000}
_CIFAR10 = _SHARED | {"n": 25_000, "epochs": 2, "lr": 2.5, "fixed_lr": 4.0, "sample_size": 5000, "test_size": 2500}
_QUICK = {"synthetic": True, "n": 120, "batch_size": 30, "width": 4, "sample_size": 60, "test_size": 60, "pairs": 3}
_PAPER = {"pairs": 11, "sample_size": 30_000, "test_size": 10_000}


@attrs.frozen(kw_only=True, slots=False)
class ErrorBounds(Design):
    """The first pair of each network chooses its noise levels. The `paper` profile only measures more precisely."""

    name = "error_bounds"
    experiment = Experiment(name, PooledPair, measure, seconds)
    profiles = {
        profile: {"mnist": _MNIST | changes, "cifar10": _CIFAR10 | changes}
        for profile, changes in [("quick", _QUICK), ("laptop", {}), ("paper", _PAPER)]
    }

    datasets: tuple[str, ...] = setting(("cifar10", "mnist"), several(choice("mnist", "cifar10")), "The data sets.")
    pairs: int | None = setting(None, optional(count(3, 1000)), "Independent pairs, the first included.")
    n: int | None = override(PooledPair, "n")
    width: int | None = override(PooledPair, "width", "Filters.")
    epochs: int | None = override(PooledPair, "epochs")
    lr: float | None = override(PooledPair, "lr", "Learning rate when the filters are trained.")
    fixed_lr: float | None = override(PooledPair, "lr", "Learning rate when the filters are fixed.")

    def points(self) -> list[tuple[dict[str, Any], list[Any]]]:
        return [
            ({"dataset": dataset, "fixed": fixed}, self.repeats(values, values["pairs"], fixed=fixed, lr=values[lr]))
            for dataset, values in self.recipes().items()
            for fixed, lr in [(False, "lr"), (True, "fixed_lr")]
        ]
