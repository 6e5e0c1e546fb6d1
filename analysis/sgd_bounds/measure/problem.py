"""A model, a loss and data, checked to define one loss for each example."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sgd_bounds.measure.batches import Batch, Data, batches, each, tensors
from sgd_bounds.measure.checks import agree, require_finite
from sgd_bounds.measure.layers import CONVOLUTIONS
from sgd_bounds.measure.loss import NOT_A_MEAN, ExampleLoss, Loss
from sgd_bounds.measure.sandbox import sandbox, state
from sgd_bounds.progress import progress

# The most examples in a batch, and the most activations. Noise is drawn for each batch, so changing FORWARD
# changes the flatness that a seed gives.
FORWARD, BACKWARD = (256, 2**26), (1024, 2**23)

NOT_SEPARATE = (
    "The model gives an example another output alone than in a batch, so that example has no loss of its own. In "
    "eval mode the model must be deterministic and must not mix examples. Look for F.dropout without "
    "training=self.training, or BatchNorm with track_running_stats=False."
)
NOT_REPEATABLE = (
    "The data must be the same each time it is read. This is a stream that can be read only once, or it is shuffled "
    "or augmented by a random generator of its own."
)


class _Footprint(TorchFunctionMode):
    """Counts the `numbers` that a forward pass produces or reads as patches, and its `products` with weights."""

    numbers = products = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.numbers += sum(tensor.numel() for tensor in tensors(result) if tensor._base is None)
        if (func is F.linear or func in CONVOLUTIONS) and len(args) > 1:
            self.products += (products := result.numel() * args[1].shape[1:].numel())
            self.numbers += products // len(args[1]) if func in CONVOLUTIONS else 0
        return result


class Problem:
    """What every measurement starts from. It is valid only inside `problem()`."""

    def __init__(self, model: nn.Module, loss_fn: Loss, data: Data, weights: list[Tensor]) -> None:
        self.model, self.loss_fn, self.data, self.weights = model, ExampleLoss(loss_fn), data, weights
        self.device, self.dtype = weights[0].device, weights[0].dtype
        self.dimension = sum(weight.numel() for weight in weights)
        self.n: int | None = None  # known after one pass
        # Convolutions and pooling are about twice as fast in this layout, but a model that calls .view() rejects it.
        self._channels_last = any(isinstance(module, nn.Conv2d) for module in model.modules())
        try:
            self._probe()
        except RuntimeError:
            self._channels_last = False
            self._probe()

    def _probe(self) -> None:
        """Run two copies of the first example, to learn the cost of one and what its output should be."""
        self._first = next(batches(self.data, 1))
        pair = self._first.twice().map(self._place)
        with torch.no_grad(), _Footprint() as footprint:
            outputs = self._call(pair.inputs)
        self._example_size = 1 + (footprint.numbers + sum(part.numel() for part in tensors(pair.inputs))) // 2
        self.cost = max(footprint.products // 2, self.dimension)  # multiplications for each example, roughly
        self.rows = _has_rows(outputs, 2)
        self._alone: Any = outputs

    def _place(self, tensor: Tensor) -> Tensor:
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        layout = torch.channels_last if self._channels_last and tensor.ndim == 4 else torch.contiguous_format
        return tensor.detach().to(self.device, dtype, memory_format=layout, copy=tensor.is_inference())

    def batches(self, limits: tuple[int, int]) -> Iterator[Batch]:
        """One pass through the data, on the model's device. From the second batch on, it shows its progress."""
        parts = batches(self.data, max(2, min(limits[0], limits[1] // self._example_size)))
        batch = next(parts)
        n = batch.size
        pairs = zip(tensors(batch.inputs), tensors(self._first.inputs), strict=True)
        if not all(torch.equal(now[:1], before) or before.isnan().any() for now, before in pairs):
            raise ValueError(NOT_REPEATABLE)
        yield batch.map(self._place)
        if following := next(parts, None):
            with progress(None, "Examples", self.n) as bar:
                while following:
                    bar.update(batch.size)
                    yield (batch := following.map(self._place))
                    n, following = n + batch.size, next(parts, None)
        self.n = n

    def _accepts(self, *args: Any, **kwargs: Any) -> bool:
        with suppress(TypeError, ValueError):
            inspect.signature(self.model.forward).bind(*args, **kwargs)
            return True
        return False

    def _call(self, inputs: Any, weights: dict[str, Tensor] | None = None) -> Any:
        inputs = each(torch.clone, inputs)  # the model may write to its input
        args: tuple[Any, ...] = (inputs,)
        kwargs = {}
        if isinstance(inputs, dict) and self._accepts(**inputs):
            args, kwargs = (), inputs
        elif isinstance(inputs, dict) and len(inputs) == 1:
            args = tuple(inputs.values())
        elif isinstance(inputs, tuple | list) and self._accepts(*inputs):
            args = tuple(inputs)
        if weights is None:
            return self.model(*args, **kwargs)
        return torch.func.functional_call(self.model, weights, args, kwargs)

    @cached_property
    def _squeezes(self) -> bool:
        """Whether the model drops the batch dimension when given one example, as `.squeeze()` does."""
        with torch.no_grad(), suppress(RuntimeError, IndexError, ValueError):
            return self.rows and not _has_rows(self._call(self._first.map(self._place).inputs), 1)
        return self.rows

    def forward(self, batch: Batch, weights: dict[str, Tensor] | None = None) -> Any:
        if batch.size == 1 and self._squeezes:
            return each(lambda part: part[:1], self._call(batch.twice().inputs, weights))
        return self._call(batch.inputs, weights)

    def loss(self, batch: Batch, weights: dict[str, Tensor] | None = None) -> Tensor:
        return self.loss_fn.mean(self.forward(batch, weights), batch.targets)

    def losses(self, batch: Batch, outputs: Any) -> Tensor:
        """Each example's loss. Outputs that are not in rows, one for each example, must be computed again singly."""
        if self.rows:
            return self.loss_fn.each(outputs, batch.targets)
        return torch.stack([self.loss(batch.part(i)) for i in range(batch.size)])

    def check(self, batch: Batch, outputs: Any) -> Tensor:
        """Each example's loss, after checking that it is finite, is that example's own, and averages to `loss_fn`."""
        outputs = each(Tensor.detach, outputs)
        self.rows &= _has_rows(outputs, batch.size)
        if not self.rows:
            with torch.no_grad():
                mean, losses = self.loss_fn.mean(outputs, batch.targets), self.losses(batch, outputs)
            if not agree(losses.mean(), require_finite(mean, "The loss"), 1e-4, 1e-6):
                raise ValueError(f"{NOT_A_MEAN} Or else: {NOT_SEPARATE}")
            return losses
        losses = self.loss_fn.checked(outputs, batch.targets)
        for own, alone in zip(tensors(outputs), tensors(self._alone), strict=False):
            if not agree(own[0], alone[0], atol=1e-5):
                raise ValueError(NOT_SEPARATE)
        self._alone = ()
        return losses


def _has_rows(outputs: Any, n: int) -> bool:
    return all(part.shape[:1] == (n,) for part in tensors(outputs))


def trainable(model: nn.Module) -> list[Tensor]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}.")
    weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("The model has no trainable parameters: none has requires_grad=True.")
    if any(nn.parameter.is_lazy(weight) or weight.is_complex() for weight in weights):
        raise ValueError("The model has complex parameters, or lazy ones that no forward pass has initialised yet.")
    return weights


@contextmanager
def problem(
    model: nn.Module,
    loss_fn: Loss,
    data: Data,
    weights: list[Tensor] | None = None,
    values: dict[str, Tensor] | None = None,
) -> Iterator[Problem]:
    """Set up a measurement, and undo it afterwards.

    It is with respect to `weights`, by default the trainable parameters. `values` replace the named parameters and
    buffers meanwhile.
    """
    weights = weights or trainable(model)
    with sandbox(model, weights):
        for name, tensor in state(model).items() if values else ():
            if values and name in values and values[name].shape == tensor.shape:
                tensor.data.copy_(values[name].detach())
        yield Problem(model, loss_fn, data, weights)


def example_losses(*arguments: Any) -> Tensor:
    """Each example's loss, for the arguments of `problem`."""
    with problem(*arguments) as task:
        parts = [task.check(batch, torch.no_grad()(task.forward)(batch)) for batch in task.batches(FORWARD)]
    return torch.cat(parts).double().cpu()
