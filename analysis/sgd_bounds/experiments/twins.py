"""Two networks trained by plain SGD from one start, in one batch order, on disjoint data: all that the bounds need.

Half the squared difference between the twins is unbiased for a variance across training sets. That gives V_t from
their gradients and Q from their final weights. docs/results.md lists every quantity in the table.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import attrs
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from sgd_bounds.experiments.rows import Row, curves, layer_spreads, perturbed, require_bounded, resumable, row
from sgd_bounds.measure import gradient_sensitivities, hessian_trace
from sgd_bounds.measure.loss import flat
from sgd_bounds.results.checkpoint import Checkpoint
from sgd_bounds.results.experiment import Experiment
from sgd_bounds.settings import FLAG, SettingError, count, setting
from sgd_bounds.training.loop import Learner, seconds_per_example
from sgd_bounds.training.recipe import Recipe, Sample

NOISE_GRID = [0.0, *(2 ** (k / 2) for k in range(-18, -1))]  # s, from 0.002 to 0.5
SENSITIVITY_GRID = [2.0**k for k in range(-11, 0, 2)]


@attrs.frozen(kw_only=True)
class Pair(Recipe):
    probe_size: int = setting(1000, count(4, 10**5), "Examples for each measurement during training.")
    sample_size: int = setting(2000, count(4, 10**5), "Examples for the Hessian trace and the perturbed losses.")
    draws: int = setting(1, count(1, 1000), "Draws of weight noise in each estimate.")
    bounds: bool = setting(True, FLAG, "Measure what only the bounds need: curvature, flatness and sensitivity.")

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.momentum or self.weight_decay or self.schedule != "constant":
            raise SettingError(
                "A pair trains by plain SGD: no momentum, weight_decay or schedule. Its bounds assume so."
            )

    def miniature(self) -> Self:
        return self.shrunk(probe_size=20, sample_size=24, draws=2)

    def check_data(self) -> None:
        self.require_examples(2)

    def marks(self) -> list[int]:
        """The steps after which the curves are logged: each epoch's last, and more while things change quickly."""
        early = {round(1.3**k) for k in range(60)} & set(range(min(4 * self.steps_per_epoch, self.steps)))
        return sorted(early | set(range(self.steps_per_epoch, self.steps + 1, self.steps_per_epoch)))

    def sensitivity_steps(self) -> set[int]:
        epochs = np.ceil(np.array([0.01, 0.03, 0.1, 0.25, 0.5, 1]) * self.epochs) if self.bounds else []
        return {int(epoch) * self.steps_per_epoch for epoch in epochs}


def measure(run: Pair, device: torch.device, checkpoint: Checkpoint) -> pd.DataFrame:
    twins = [Learner(run, sample) for sample in run.samples("train", device, size=run.n, count=2)]
    (test,) = run.samples("test", device, size=run.test_size)
    return resumable(twins, checkpoint, lambda epoch: _epoch(twins, test, epoch, run), _final(twins, test, run))


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    """Norms whose squares sum to that of all the tensors. A very long sum in float32 would lose digits."""
    parts = [part for x in tensors for part in (x.chunk(1 + x.numel() // 2**20) if x.numel() > 2**20 else [x])]
    return torch.stack(torch._foreach_norm(parts))


def _epoch(twins: list[Learner], test: Sample, epoch: int, run: Pair) -> Iterator[Row]:
    a, b = twins
    marks, step = set(run.marks()), epoch * run.steps_per_epoch
    if step == 0:
        yield from curves(a, test, step, run)
    norms, distances, losses = [], [], []  # they stay on the device until the next mark
    for batch_losses in zip(a.epoch(epoch), b.epoch(epoch), strict=True):
        step += 1
        losses.append(torch.stack(batch_losses))
        norms.append(_norms(a.gradients))
        torch._foreach_sub_(a.gradients, b.gradients)
        distances.append(_norms(a.gradients))
        if step in marks:
            seen = require_bounded(torch.cat(losses, 1), step)
            yield row("V_sum", step, torch.stack(distances).double().square().sum() / 2)
            yield row("squared_gradient_sum", step, torch.stack(norms).double().square().sum(), twin=0)
            for twin, own in enumerate(seen):
                yield row("least_loss", step, own.min(), twin=twin)
                yield row("most_loss", step, own.max(), twin=twin)
            yield from curves(a, test, step, run)
            norms, distances, losses = [], [], []
    yield row("Q", step, _norms(torch._foreach_sub(a.weights, b.weights)).detach().double().square().sum() / 2)
    if step in run.sensitivity_steps():
        yield from _lemma_3(a, test, step, run)


def _lemma_3(learner: Learner, test: Sample, step: int, run: Pair) -> Iterator[Row]:
    """The two terms of Lemma 3 that involve the population gradient.

    Squaring a gradient from held-out data would add its sampling error. Both are instead the inner product of two
    independent halves, which is unbiased: 2f(both) - the mean of f(each), for a squared norm f.
    """
    inputs, labels = test.first(min(run.probe_size, len(test.labels)) // 2 * 2)
    halves = list(zip(inputs.chunk(2), labels.chunk(2), strict=True))
    options: Any = {"sigmas": SENSITIVITY_GRID, "draws": run.draws, "seed": run.stream("sensitivity", step)}
    both, *each = (
        gradient_sensitivities(learner.model, F.cross_entropy, x, **options) for x in [(inputs, labels), *halves]
    )
    for s, value in zip(SENSITIVITY_GRID, 2 * np.array(both) - np.mean(each, 0), strict=True):
        yield row("sensitivity", step, value, twin=0, s=s)
    own = learner.mean_gradient(*learner.sample.first(run.n))
    first, second = (flat(torch._foreach_sub(own, learner.mean_gradient(*half))).double() for half in halves)
    yield row("gradient_offset", step, first @ second, twin=0)


def _final(twins: list[Learner], test: Sample, run: Pair) -> Iterator[Row]:
    step = run.steps
    yield from layer_spreads(twins)
    for twin, learner in enumerate(twins):
        for part, sample in [("train", learner.sample), ("test", test)]:
            losses, right = learner.evaluate(sample.inputs, sample.labels)
            yield row("loss", step, require_bounded(losses, step).double().mean(), twin=twin, part=part)
            yield row("squared_loss", step, losses.double().square().mean(), twin=twin, part=part)
            yield row("error", step, 1 - right.double().mean(), twin=twin, part=part)
            if part == "train":
                yield row("least_loss", step, losses.min(), twin=twin, part="final")
                yield row("most_loss", step, losses.max(), twin=twin, part="final")
            if not run.bounds:
                continue
            subset = sample.first(run.sample_size)
            if part == "train":
                trace = hessian_trace(learner.model, F.cross_entropy, subset)
                yield row("hessian_trace", step, trace.value, twin=twin, part=part)
            seed = run.stream("flatness", twin)
            yield from perturbed(learner, subset, twin, part, sigmas=NOISE_GRID, draws=run.draws, seed=seed)


def seconds(run: Pair, device: torch.device) -> float:
    """Time a few steps, and count the rest in training examples, with a forward pass as a third of one."""
    probe, sample = min(run.probe_size, run.n), min(run.sample_size, run.n)
    training = 2 * run.n * run.epochs + len(run.marks()) * probe * 5 / 3
    sensitivity = len(run.sensitivity_steps()) * (2 * probe * (1 + run.draws * len(SENSITIVITY_GRID)) + run.n)
    final = run.bounds * 2 * sample * (8 + 4 * run.draws * len(NOISE_GRID) / 3)
    return math.fsum([training, sensitivity, final]) * seconds_per_example(run, device)


TWINS = Experiment("twins", Pair, measure, seconds)
