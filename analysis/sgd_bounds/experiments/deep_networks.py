"""Figure 1: pairs of networks across widths and levels of label noise, an MLP on MNIST and AlexNet on CIFAR-10."""

from typing import Any, ClassVar

import attrs

from sgd_bounds.experiments.design import NetworkDesign, Profile, override
from sgd_bounds.experiments.twins import TWINS, Pair
from sgd_bounds.settings import choice, count, optional, real, setting, several

_NOISES = {"label_noises": (0.0, 0.1, 0.2, 0.4, 0.6)}
_QUICK = {"synthetic": True, "n": 120, "batch_size": 30, "epochs": 6, "probe_size": 40, "sample_size": 40, "pairs": 3}
_PAPER = {"probe_size": 5000, "sample_size": 10_000, "draws": 4, "pairs": 5}
_MLP, _ALEXNET = {"model": "mlp"} | _NOISES, {"model": "alexnet"} | _NOISES

PROFILES: dict[str, Profile] = {
    "quick": {
        "mnist": _MLP | _QUICK | {"lr": 0.05, "width": 16, "widths": (8, 16), "label_noises": (0.0, 0.4)},
        "cifar10": _ALEXNET | _QUICK | {"lr": 0.02, "width": 4, "widths": (2, 4), "label_noises": (0.0, 0.4)},
    },
    "laptop": {
        "mnist": _MLP
        | {"n": 9600, "lr": 0.1, "epochs": 100, "width": 512, "widths": (64, 128, 256, 512, 1024)}
        | {"probe_size": 2000, "sample_size": 9600, "pairs": 3},
        "cifar10": _ALEXNET
        | {"n": 4800, "lr": 0.03, "epochs": 75, "width": 16, "widths": (6, 8, 12, 16, 24), "head": 256}
        | {"probe_size": 1000, "sample_size": 2000, "pairs": 3},
    },
    # The published sizes, on halves of the data. Momentum 0.9 is replaced by ten times the learning rate.
    "paper": {
        "mnist": _MLP
        | _PAPER
        | {"n": 30_000, "lr": 0.1, "epochs": 500, "width": 512, "widths": (128, 256, 512, 1024, 2048)},
        "cifar10": _ALEXNET
        | _PAPER
        | {"n": 25_000, "lr": 0.01, "epochs": 200, "width": 64, "widths": (16, 32, 64, 96, 128)}
        | {"head": 4096, "dropout": 0.5},
    },
}
_WIDTHS = optional(several(count(1, 16384)))


@attrs.frozen(kw_only=True, slots=False)
class PairDesign(NetworkDesign):
    """What the designs made of pairs have in common."""

    experiment = TWINS
    profiles: ClassVar[dict[str, Profile]] = PROFILES

    datasets: tuple[str, ...] = setting(("cifar10", "mnist"), several(choice("mnist", "cifar10")), "The data sets.")
    label_noises: tuple[float, ...] | None = setting(None, optional(several(real(0, 1))), "Levels of label noise.")
    pairs: int | None = setting(None, optional(count(3, 1000)), "Independent repetitions at each point.")
    mnist_width: int | None = override(Pair, "width", "Hidden units of the MLP, where width is not varied.")
    cifar10_width: int | None = override(Pair, "width", "AlexNet's first filters, where width is not varied.")
    dropout: float | None = override(Pair, "dropout")
    probe_size: int | None = override(Pair, "probe_size")


@attrs.frozen(kw_only=True, slots=False)
class DeepNetworks(PairDesign):
    name = "deep_networks"

    mnist_widths: tuple[int, ...] | None = setting(None, _WIDTHS, "The widths of the MLP to compare.")
    cifar10_widths: tuple[int, ...] | None = setting(None, _WIDTHS, "The widths of AlexNet to compare.")
    label_noise: float | None = override(Pair, "label_noise", "Label noise, where it is not varied.")
    sample_size: int | None = override(Pair, "sample_size")
    draws: int | None = override(Pair, "draws")

    def points(self) -> list[tuple[dict[str, Any], list[Any]]]:
        return [
            ({"dataset": dataset, "varied": varied, "x": x}, self.repeats(values, values["pairs"], **{varied: x}))
            for dataset, values in self.recipes().items()
            for varied in ("width", "label_noise")
            for x in values[f"{varied}s"]
        ]
