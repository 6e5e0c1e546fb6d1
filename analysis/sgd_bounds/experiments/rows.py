"""The tidy table that a run returns, and the measurements that several experiments share."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pandas as pd
import torch.nn.functional as F
from torch import Tensor

from sgd_bounds.measure import gradient_dispersion, perturbed_losses
from sgd_bounds.progress import progress
from sgd_bounds.results.checkpoint import Checkpoint
from sgd_bounds.training.loop import Learner, restore, state
from sgd_bounds.training.recipe import Sample

DIVERGED = 1e8  # a loss beyond this
COLUMNS = {"quantity": "string", "step": "int64", "twin": "int8", "part": "string", "s": "float64", "value": "float64"}

Row = tuple[str, int, int, str, float, float]


def row(quantity: str, step: int, value: Any, *, twin: int = -1, part: str = "", s: float = 0.0) -> Row:
    return quantity, step, twin, part, s, float(value)


def table(rows: list[Row]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype(COLUMNS)


class Diverged(ArithmeticError):
    def __init__(self, step: int) -> None:
        self.step = step


def require_bounded(losses: Tensor, step: int) -> Tensor:
    if not losses.max() < DIVERGED:
        raise Diverged(step)
    return losses


def resumable(
    learners: list[Learner], checkpoint: Checkpoint, epoch: Callable[[int], Iterable[Row]], final: Iterable[Row]
) -> pd.DataFrame:
    """The rows of each epoch and then the `final` ones, with a checkpoint after each epoch. Divergence ends them."""
    notes = checkpoint.resume() or {"epoch": 0, "rows": []}
    restore(learners, checkpoint.weights)
    rows = notes["rows"]
    try:
        for number in progress(range(notes["epoch"], learners[0].recipe.epochs), "Epochs"):
            rows.extend(epoch(number))
            checkpoint.save(state(learners), {"epoch": number + 1, "rows": rows})
        rows.extend(final)
    except Diverged as error:
        rows.append(row("diverged", error.step, 1))
    return table(rows)


def layer_spreads(twins: list[Learner]) -> Iterator[Row]:
    """Each tensor's share of Q and of the weights, at the end of training."""
    step = twins[0].recipe.steps
    for (name, a), b in zip(twins[0].model.named_parameters(), twins[1].weights, strict=True):
        yield row("layer_Q", step, (a - b).detach().double().square().sum() / 2, part=name)
        yield row("layer_size", step, a.numel(), part=name)


def perturbed(learner: Learner, examples: Any, twin: int, part: str, **options: Any) -> Iterator[Row]:
    """The trained network's losses and error at each noise level. `options` are those of `perturbed_losses`."""
    for quantity, values in perturbed_losses(learner.model, F.cross_entropy, examples, **options).items():
        for s, value in values.items():
            yield row(f"perturbed_{quantity}", learner.recipe.steps, value, twin=twin, part=part, s=s)


def curves(learner: Learner, test: Sample, step: int, run: Any, twin: int = 0) -> Iterator[Row]:
    """One network's loss, accuracy and single-run dispersion, on the first `probe_size` examples."""
    for part, sample in [("train", learner.sample), ("test", test)]:
        losses, right = learner.evaluate(*sample.first(run.probe_size))
        yield row("probe_loss", step, require_bounded(losses, step).mean(), twin=twin, part=part)
        yield row("accuracy", step, right.float().mean(), twin=twin, part=part)
        if (wrong := sample.mislabelled[: run.probe_size]).any():
            yield row("mislabelled_accuracy", step, right[wrong].float().mean(), twin=twin, part=part)
    probe = learner.sample.first(run.probe_size // 2)
    spread = gradient_dispersion(learner.model, F.cross_entropy, probe, batch_size=run.batch_size)
    yield row("single_run_dispersion", step, spread.value, twin=twin)
