"""Local gradient sensitivity: how far noise on the weights moves the mean gradient."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from sgd_bounds.measure.batches import Batch, Data
from sgd_bounds.measure.checks import require_count, require_finite, require_scale
from sgd_bounds.measure.estimate import Estimate, monte_carlo
from sgd_bounds.measure.layers import FastLinear
from sgd_bounds.measure.loss import Loss, gradient
from sgd_bounds.measure.noise import gaussian, shifted
from sgd_bounds.measure.problem import BACKWARD, Problem, problem
from sgd_bounds.progress import progress

FEW = 512  # examples behind the control variate
PILOT = 10  # draws that decide whether it pays, and are then discarded


class _Change:
    """The squared change, under noise, of the mean gradient over some batches."""

    def __init__(self, task: Problem, batches: Callable[[], Iterable[Batch]]) -> None:
        self.task, self.batches = task, batches
        self.plain = require_finite(self._gradient(check=True), "The gradient")

    def _gradient(self, *, check: bool = False) -> Tensor:
        task = self.task
        self.n, total = 0, torch.zeros(task.dimension, dtype=task.dtype, device=task.device)
        for batch in self.batches():
            with FastLinear():
                outputs = task.forward(batch)
            if check:
                task.check(batch, outputs)
            total.add_(gradient(task.loss_fn.mean(outputs, batch.targets), task.weights), alpha=batch.size)
            self.n += batch.size
        return total.div_(self.n)

    def __call__(self, noise: list[Tensor], sigma: float) -> float:
        if not sigma:
            return 0.0
        with shifted(self.task.weights, noise, sigma):
            return self._gradient().sub_(self.plain).square_().sum().item()


def _directions(task: Problem, seed: int) -> Iterator[list[Tensor]]:
    generator = torch.Generator(task.device).manual_seed(seed)
    while True:
        yield [gaussian(weight, generator) for weight in task.weights]


def _control(whole: _Change, noises: Iterator[list[Tensor]], sigma: float) -> Callable[[list[Tensor]], float] | None:
    """A term of mean zero that cancels most of a draw's luck, if the first few examples can tell that luck.

    A direction that moves their gradient more than usual moves everyone's. What is usual for them is cheap to learn,
    from other directions, on which it spends as much as the draw itself costs.
    """
    if whole.n < 8 * FEW:
        return None
    first: list[Batch] = []
    for batch in islice(whole.task.batches((FEW, BACKWARD[1])), 16):
        first.append(batch)
        if sum(part.size for part in first) >= FEW:
            break
    few, repeats = _Change(whole.task, lambda: first), min(whole.n // FEW, 64)
    pilot = [(whole(noise, sigma), few(noise, sigma)) for noise in islice(noises, PILOT)]
    (variance, covariance), (_, own) = np.cov(np.transpose(pilot))
    if not covariance**2 * (1 - 1 / repeats) > variance * own / 2:  # at twice the cost, it must halve the variance
        return None

    def term(noise: list[Tensor]) -> float:
        usual = sum(few(other, sigma) for other in islice(noises, repeats)) / repeats
        return covariance / own * (usual - few(noise, sigma))

    return term


def gradient_sensitivity(
    model: nn.Module,
    loss_fn: Loss,
    data: Data,
    *,
    sigma: float,
    draws: int | None = None,
    rtol: float = 0.01,
    seed: int = 0,
) -> Estimate:
    """Ψ = E‖∇L(w) - ∇L(w + ζ)‖², where L is the mean loss on `data` and ζ is Gaussian noise.

    Each entry of ζ has standard deviation `sigma`. It takes `draws` values of ζ, at one gradient over all the data
    each. By default it takes as many as bring the standard error to `rtol` of the value, and on large data it needs
    fewer through a control variate. Both are unbiased. Lemma 3 has the population gradient in place of ∇L: on held-out
    data this errs upward, by a term that falls as one over the number of examples.
    """
    require_scale("sigma", sigma)
    with problem(model, loss_fn, data) as task:
        change, noises = _Change(task, lambda: task.batches(BACKWARD)), _directions(task, seed)
        control = _control(change, noises, sigma) if sigma and draws is None else None

        def sample(count: int) -> Iterator[tuple[int, Tensor]]:
            own = progress(islice(noises, count if sigma else 1), "Gradients", count)
            values = [change(noise, sigma) + (control(noise) if control else 0) for noise in own]
            yield 1, torch.tensor(values, dtype=torch.float64)

        return monte_carlo(task, sample, draws=draws, rtol=rtol, label="The gradient sensitivity")


def gradient_sensitivities(
    model: nn.Module, loss_fn: Loss, data: Data, *, sigmas: Sequence[float], draws: int = 4, seed: int = 0
) -> list[float]:
    """Ψ at each noise level, from the same `draws` directions. It costs 1 + `draws` × levels gradients."""
    require_count("draws", draws, 1)
    require_scale("sigma", *sigmas)
    with problem(model, loss_fn, data) as task:
        change = _Change(task, lambda: task.batches(BACKWARD))
        noises = progress(islice(_directions(task, seed), draws), "Gradient sensitivity", draws)
        return np.mean([[change(noise, sigma) for sigma in sigmas] for noise in noises], axis=0).tolist()
