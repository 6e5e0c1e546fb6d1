"""How one network is trained, and the data and initial weights that follow from that."""

import hashlib
from typing import Any, NamedTuple, Self

import attrs
import torch
from torch import Tensor, nn

from sgd_bounds.settings import FLAG, SEED, SettingError, choice, count, optional, real, setting
from sgd_bounds.training import data
from sgd_bounds.training.models import MODELS

MOST_WEIGHTS = 200_000_000


class Sample(NamedTuple):
    inputs: Tensor
    labels: Tensor
    mislabelled: Tensor  # where label noise changed the label

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.inputs.movedim(1, -1).index_select(0, rows).movedim(-1, 1), self.labels[rows]  # whole-row copies

    def first(self, count: int) -> tuple[Tensor, Tensor]:
        """Inputs and labels to measure on. Rows are in random order, so the first are a random subset."""
        return self.inputs[:count], self.labels[:count]


@attrs.frozen(kw_only=True)
class Recipe:
    """A new setting must default to the value that changes nothing, so that earlier runs stay valid."""

    dataset: str = setting("mnist", choice(*data.SOURCES), "The data set.")
    synthetic: bool = setting(False, FLAG, "Use made-up images of the same shape, to test the code.")
    n: int = setting(120, count(4, 10**5), "Training examples for each network.")
    test_size: int = setting(10**4, count(4, 10**5), "The most test examples to use.")
    label_noise: float = setting(0.0, real(0, 1), "Chance that a label is redrawn, in training and test data.")
    model: str = setting("mlp", choice(*MODELS), "The architecture.")
    width: int = setting(16, count(1, 16384), "Hidden units of the MLP, or filters in the first convolution.")
    head: int = setting(16, count(1, 4096), "Units in each dense layer after the convolutions.")
    dropout: float = setting(0.0, real(0, 0.95), "Dropout rate.")
    lr: float = setting(0.1, real(0, 1e6, above=True), "Learning rate.")
    batch_size: int = setting(60, count(1, 10**5), "Examples in a batch.")
    epochs: int = setting(1, count(1, 10**4), "Passes over the training data, fixed in advance.")
    momentum: float = setting(0.0, real(0, 0.999), "Nesterov momentum.")
    weight_decay: float = setting(0.0, real(0, 1), "Weight decay.")
    max_norm: float | None = setting(None, optional(real(0, 1e6, above=True)), "Gradients are clipped to this norm.")
    schedule: str = setting("constant", choice("constant", "steps"), "With steps, lr falls tenfold at 1/2 and 3/4.")
    crop: int = setting(0, count(0, 8), "Shift each training image by up to this many pixels.")
    flip: bool = setting(False, FLAG, "Mirror half of the training images.")
    seed: int = setting(0, SEED, "Seed of all random draws.")
    replicate: int = setting(0, count(0, 999), "Which independent repetition this is.")

    def __attrs_post_init__(self) -> None:
        if self.batch_size > self.n:
            raise SettingError(f"batch_size must be from 1 to n, which is {self.n}; got {self.batch_size}.")
        if self.model in ("alexnet", "vgg16") and self.dataset == "mnist":
            raise SettingError(f"model {self.model} needs 32 × 32 images, which mnist does not have.")
        if self.width > 64 and self.weights > MOST_WEIGHTS:  # counting is slow, and no narrower network comes near
            raise SettingError(f"width {self.width} gives {self.weights:,} weights; the limit is {MOST_WEIGHTS:,}.")

    @property
    def steps_per_epoch(self) -> int:
        """All batches are full. The examples left over are different ones in each epoch."""
        return self.n // self.batch_size

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def weights(self) -> int:
        with torch.device("meta"):
            return sum(weight.numel() for weight in self._build().parameters())

    def shrunk(self, **changes: Any) -> Self:
        """The same recipe at a tiny size, on made-up images."""
        sizes: Any = {"n": 50, "batch_size": 16, "test_size": 30, "width": 3, "head": 8, "epochs": 3}
        sizes |= {"synthetic": True, "seed": 1, "replicate": 1} | changes
        return attrs.evolve(self, **sizes)

    def rate(self, epoch: int) -> float:
        """The learning rate in an epoch, counted from 0."""
        drops = (epoch >= self.epochs / 2) + (epoch >= self.epochs * 3 / 4) if self.schedule == "steps" else 0
        return self.lr / 10**drops

    def stream(self, *names: object) -> int:
        """A seed for one source of randomness. Adding another source leaves every existing one as it was."""
        return int.from_bytes(hashlib.sha256(repr((self.seed, self.replicate, *names)).encode()).digest()[:4])

    def generator(self, *names: object) -> torch.Generator:
        return torch.Generator().manual_seed(self.stream(*names))

    def network(self, device: torch.device) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.stream("weights"))
            return self._build().to(device)

    def _build(self) -> nn.Module:
        source = data.SOURCES[self.dataset]
        shape = torch.Size([*(source.shape[2:] or (1,)), *source.shape[:2]])
        return MODELS[self.model](shape, source.classes, width=self.width, head=self.head, dropout=self.dropout)

    def require_examples(self, count: int) -> None:
        most = len(data.load(self.dataset, "train", synthetic=self.synthetic).labels) // count
        if self.n > most:
            name = "synthetic " * self.synthetic + self.dataset
            raise SettingError(f"n must be at most {most:,}, for {count} disjoint sample(s) of {name}; got {self.n:,}.")

    def prepared(self, images: Tensor) -> Tensor:
        """What the network is given, from pixels between 0 and 255, which it may overwrite."""
        reference = data.load(self.dataset, "train", synthetic=self.synthetic).pixels[:2000].double()
        std, mean = (x.float().to(images.device) for x in torch.std_mean(reference, (0, 2, 3), keepdim=True))
        return images.sub_(mean).div_(std)

    def samples(self, split: str, device: torch.device, *, size: int, count: int = 1) -> list[Sample]:
        """`count` disjoint random samples of standardised images. A test sample is cut to what there is."""
        pixels, labels = data.load(self.dataset, split, synthetic=self.synthetic)
        if split == "train":
            self.require_examples(count)
        draws = self.generator("label noise", split)
        redrawn = torch.rand(len(labels), generator=draws) < self.label_noise
        random = torch.randint(data.SOURCES[self.dataset].classes, labels.shape, generator=draws)
        noisy = torch.where(redrawn, random, labels)
        samples = []
        for rows in torch.randperm(len(labels), generator=self.generator("sample", split)).split(size)[:count]:
            inputs = self.prepared(pixels[rows].to(device, torch.float32, memory_format=torch.channels_last))
            samples.append(Sample(inputs, noisy[rows].to(device), (noisy != labels)[rows].to(device)))
        return samples
