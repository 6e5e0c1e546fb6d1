"""Algorithm 1 under label noise, beside plain SGD and two controls: a lower learning rate, and early stopping.

The four networks of a run share their data, start and batch order, and are one network until clipping begins.
"""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import attrs
import pandas as pd
import torch
from torch import Tensor

from sgd_bounds.experiments.deep_networks import PROFILES
from sgd_bounds.experiments.design import NetworkDesign, Profile, override
from sgd_bounds.experiments.rows import Diverged, Row, curves, require_bounded, row, table
from sgd_bounds.progress import progress
from sgd_bounds.results.checkpoint import Checkpoint
from sgd_bounds.results.experiment import Experiment
from sgd_bounds.settings import SettingError, choice, count, optional, real, setting, several
from sgd_bounds.training.clipping import DynamicClip
from sgd_bounds.training.loop import Learner, restore, seconds_per_example, state
from sgd_bounds.training.recipe import Recipe, Sample

ARMS = ["plain", "clipped", "slow", "stopped"]  # by their number in the column `twin`


@attrs.frozen(kw_only=True)
class Arms(Recipe):
    alpha: float = setting(0.1, real(0, 1, above=True), "A clipped gradient's norm, as a fraction of the threshold.")
    start_epoch: int = setting(1, count(1, 10**4), "Clipping begins after this epoch.")
    probe_size: int = setting(1000, count(4, 10**5), "Examples for each measurement during training.")

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.start_epoch >= self.epochs:
            raise SettingError(f"start_epoch must be below epochs, which is {self.epochs}; got {self.start_epoch}.")

    def miniature(self) -> Self:
        return self.shrunk(probe_size=20, start_epoch=1)

    def check_data(self) -> None:
        self.require_examples(2)


class Clipped(Learner):
    clip: DynamicClip

    def backward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        losses = super().backward(inputs, labels)
        self.clip.step()
        return losses


def _mean_norm(learner: Learner, epoch: int, lr: float) -> float:
    """Train for an epoch, and return the mean norm of the gradients applied."""
    norms = [torch.stack(torch._foreach_norm(learner.gradients)) for _ in learner.epoch(epoch, lr)]
    return torch.stack(norms).norm(dim=1).mean().item()


def measure(run: Arms, device: torch.device, checkpoint: Checkpoint) -> pd.DataFrame:
    train, held_out = run.samples("train", device, size=run.n, count=2)
    (test,) = run.samples("test", device, size=run.test_size)
    clipped = Clipped(run, train)
    clipped.clip = DynamicClip(clipped.weights, run.alpha)
    arms = [Learner(run, train), clipped, Learner(run, train), Learner(run, train)]
    start = {"epoch": 0, "rows": [], "clip": clipped.clip.state_dict(), "norm": 1.0, "best": -1.0, "best_step": 0}
    notes: dict[str, Any] = checkpoint.resume() or start
    restore(arms, checkpoint.weights)
    clipped.clip.load_state_dict(notes["clip"])
    try:
        for epoch in progress(range(notes["epoch"], run.epochs), "Epochs"):
            notes["rows"] += list(_epoch(arms, held_out, test, epoch, run, notes))
            checkpoint.save(state(arms), notes | {"epoch": epoch + 1, "clip": clipped.clip.state_dict()})
        final = [row("clip_rate", run.steps, clipped.clip.clip_rate), row("stopped_at", run.steps, notes["best_step"])]
        for number, arm in enumerate(arms):
            for part, sample in [("train", train), ("test", test)]:
                right = arm.evaluate(sample.inputs, sample.labels)[1]
                final.append(row("final_accuracy", run.steps, right.double().mean(), twin=number, part=part))
    except Diverged as error:
        final = [row("diverged", error.step, 1)]
    return table(notes["rows"] + final)


def _epoch(arms: list[Any], held_out: Sample, test: Sample, epoch: int, run: Arms, notes: Any) -> Iterator[Row]:
    plain, clipped, slow, stopped = arms
    step = (epoch + 1) * run.steps_per_epoch
    norm = _mean_norm(plain, epoch, run.lr)
    lengths = [run.lr * norm]
    if epoch < run.start_epoch:
        for arm in (clipped, slow):
            arm.model.load_state_dict(plain.model.state_dict())
        notes["norm"] = norm
    else:
        lengths.append(run.lr * _mean_norm(clipped, epoch, run.lr))
        lr = min(lengths[1] / notes["norm"], run.lr) if notes["norm"] else run.lr  # at last epoch's gradient norm
        notes["norm"] = _mean_norm(slow, epoch, lr)
        lengths.append(lr * notes["norm"])
        yield row("slow_lr", step, lr)
    for number, length in enumerate(lengths):
        yield row("step_length", step, length, twin=number)
        yield from curves(arms[number], test, step, run, number)
    losses, right = plain.evaluate(*held_out.first(run.probe_size))
    require_bounded(losses, step)
    if (accuracy := right.double().mean().item()) > notes["best"]:
        notes |= {"best": accuracy, "best_step": step}
        stopped.model.load_state_dict(plain.model.state_dict())


def seconds(run: Arms, device: torch.device) -> float:
    epochs = run.epochs + 2 * (run.epochs - run.start_epoch)
    return epochs * math.fsum([run.n, 5 / 3 * min(run.probe_size, run.n)]) * seconds_per_example(run, device)


# The talk's clipping begins 3% of the way through training on MNIST, and 10% on CIFAR-10. So does the laptop's.
_LENGTHS = {
    "quick": {"mnist": (6, 2), "cifar10": (6, 2)},
    "laptop": {"mnist": (66, 2), "cifar10": (60, 6)},
    "paper": {"mnist": (500, 15), "cifar10": (200, 20)},
}


@attrs.frozen(kw_only=True, slots=False)
class Clipping(NetworkDesign):
    name = "clipping"
    experiment = Experiment("clipping", Arms, measure, seconds)
    profiles: ClassVar[dict[str, Profile]] = {
        profile: {
            dataset: PROFILES[profile][dataset] | {"epochs": epochs, "start_epoch": start, "label_noises": (0.2, 0.4)}
            for dataset, (epochs, start) in lengths.items()
        }
        for profile, lengths in _LENGTHS.items()
    }

    datasets: tuple[str, ...] = setting(("cifar10", "mnist"), several(choice("mnist", "cifar10")), "The data sets.")
    label_noises: tuple[float, ...] | None = setting(None, optional(several(real(0, 1), 6)), "Levels of label noise.")
    seeds: int = setting(3, count(2, 1000), "Independent repetitions of each setting.")
    alpha: float | None = override(Arms, "alpha")
    start_epoch: int | None = override(Arms, "start_epoch")
    mnist_width: int | None = override(Arms, "width", "Hidden units of the MLP.")
    cifar10_width: int | None = override(Arms, "width", "AlexNet's first filters.")
    dropout: float | None = override(Arms, "dropout")
    probe_size: int | None = override(Arms, "probe_size")

    def points(self) -> list[tuple[dict[str, Any], list[Any]]]:
        return [
            ({"dataset": dataset, "label_noise": noise}, self.repeats(values, self.seeds, label_noise=noise))
            for dataset, values in self.recipes().items()
            for noise in values["label_noises"]
        ]
