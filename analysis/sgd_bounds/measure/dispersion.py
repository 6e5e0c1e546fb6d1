"""Gradient dispersion: the variance of a batch gradient."""

from typing import Any

from torch import nn

from sgd_bounds.measure.batches import Data
from sgd_bounds.measure.checks import require_count
from sgd_bounds.measure.estimate import Estimate
from sgd_bounds.measure.loss import Loss
from sgd_bounds.measure.norms import general_norms, norms_and_sums
from sgd_bounds.measure.problem import BACKWARD, problem


def gradient_dispersion(model: nn.Module, loss_fn: Loss, data: Data, *, batch_size: int = 1) -> Estimate:
    """The trace of the sample covariance of the examples' gradients, divided by `batch_size`. It is exact.

    It is the spread of batches about this data's own mean gradient. Lemma 3's Ṽ adds the squared distance from the
    training to the population gradient, which is most of it once a network overfits. Theorem 1's V is across runs.

    >>> import torch
    >>> model = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.zeros_(model.weight)
    >>> data = torch.tensor([[1.0], [3.0]]), torch.ones(2, 1)  # the gradients are -2 and -6
    >>> gradient_dispersion(model, nn.MSELoss(), data, batch_size=4)
    Estimate(value=2.0, stderr=0.0)
    """
    require_count("batch_size", batch_size, 1)
    with problem(model, loss_fn, data) as task:
        n, squares = 0, 0.0
        total: Any = 0.0
        for norms, gradient_sum in norms_and_sums(task, sums=True):
            n += len(norms)
            squares += norms.double().sum().item()
            total += gradient_sum.double()
        if n < 2:
            raise ValueError("A sample covariance needs at least two examples; the data holds one.")
        spread = squares - total.dot(total).item() / n
        if spread < 1e-3 * squares:  # the gradients are nearly equal, and that difference was mostly rounding
            mean = (total / n).to(task.dtype)
            spread = sum(general_norms(task, batch, mean)[0].double().sum().item() for batch in task.batches(BACKWARD))
        return Estimate(spread / (n - 1) / batch_size)
