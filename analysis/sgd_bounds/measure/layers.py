"""Each example's squared gradient norm in one layer, from the layer's input and the gradient at its output.

A layer that applies one matrix to rows a_t, and receives the gradients g_t, has the weight gradient Σ_t g_t a_tᵀ. With
one row for each example, its squared norm is ‖a‖²‖g‖² (Goodfellow, arXiv 1510.01799). With several, as in a
convolution or a sequence, it is also Σ_{t,u} (a_t·a_u)(g_t·g_u), which is cheaper when the rows are few.

Each class takes the arguments of the `torch.nn.functional` call that it stands for.
"""

from functools import cached_property, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _suits_onednn(tensor: Tensor, multiplications: int) -> bool:
    """Whether to multiply by oneDNN, which on some processors is twice as fast in float32 as the default BLAS."""
    plain = tensor.is_cpu and tensor.dtype == torch.float32 and tensor.layout == torch.strided
    return multiplications >= 2**21 and plain and torch.backends.mkldnn.is_available()


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the fastest kernel. It can be differentiated once."""
    if input.ndim == weight.ndim == 2 and _suits_onednn(input, len(input) * weight.numel()):
        return F.linear(input.contiguous().to_mkldnn(), weight, bias).to_dense()
    return F.linear(input, weight, bias)


class FastLinear(TorchFunctionMode):
    """Inside, every dense layer runs through `linear`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (linear if func is F.linear else func)(*args, **(kwargs or {}))


def row_squares(tensor: Tensor, n: int) -> Tensor:
    rows = tensor.reshape(n, -1)  # vector_norm makes no copy, but loses digits on long rows
    return torch.linalg.vector_norm(rows, dim=1).square() if rows.shape[1] <= 4096 else rows.square().sum(1)


def _gram(rows: Tensor) -> Tensor:
    """The inner products among each example's rows."""
    return row_squares(rows, len(rows)) if rows.shape[1] == 1 else rows @ rows.mT


def _inner(first: Tensor, second: Tensor, n: int) -> Tensor:
    """The inner product of each example's two Gram matrices, which only rounding could make negative."""
    return (first.reshape(n, -1) * second.reshape(n, -1)).sum(1).clamp(min=0)


class Layer:
    """One call of a layer with parameters."""

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None = None
    batched = True  # whether the call treats the first dimension of its input as separate cases
    linear = True  # whether it is linear in its input

    def squared_norms(self, grad: Tensor, n: int, wanted: set[int]) -> Tensor:
        """For each of n examples, over the parameters whose `id` is in `wanted`."""
        total = grad.new_zeros(n)
        if id(self.weight) in wanted:
            total += self.weight_norms(grad, n)
        if id(self.bias) in wanted:
            rows = self.rows(grad, n)
            total += row_squares(rows.sum(1) if rows.shape[1] > 1 else rows, n)
        return total

    def rows(self, tensor: Tensor, n: int) -> Tensor:
        """A tensor shaped like the output, as (example, position, feature)."""
        return tensor.reshape(n, -1, tensor.shape[-1])

    def weight_norms(self, grad: Tensor, n: int) -> Tensor:
        raise NotImplementedError


class Dense(Layer):
    _gram: Tensor | None = None  # of the inputs, kept because it is the same in every backward pass

    def __init__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        self.input, self.weight, self.bias = input, weight, bias
        self.batched = input.ndim >= 2 and weight.ndim == 2 and input.layout == torch.strided

    def weight_norms(self, grad: Tensor, n: int) -> Tensor:
        a, g = self.rows(self.input, n), self.rows(grad, n)
        (_, positions, inputs), outputs = a.shape, g.shape[2]
        if positions > 1 and positions * (inputs + outputs) > inputs * outputs:
            return row_squares(g.mT @ a, n)
        if self._gram is None:
            self._gram = _gram(a)
        return _inner(self._gram, _gram(g), n)


class Convolution(Layer):
    weight: Tensor
    _gram: Tensor | None = None

    def __init__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        self.input, self.weight, self.bias, self.groups = input, weight, bias, groups
        self.batched = input.ndim == weight.ndim
        self.kernel = weight.shape[2:]
        self.stride, self.padding, self.dilation = map(self._per_axis, (stride, padding, dilation))

    def _per_axis(self, option: Any) -> list[Any]:
        values = list(option) if isinstance(option, tuple | list) else [option]
        return values * (len(self.kernel) // len(values))

    def rows(self, tensor: Tensor, n: int) -> Tensor:
        return super().rows(tensor.movedim(1, -1), n)

    @cached_property
    def _padded(self) -> Tensor:
        margins: list[int] = []
        for size, pad, gap in zip(self.kernel, self.padding, self.dilation, strict=True):
            reach = gap * (size - 1)
            margins[:0] = {"same": (reach // 2, reach - reach // 2), "valid": (0, 0)}.get(pad, (pad, pad))
        return F.pad(self.input, margins) if any(margins) else self.input

    def weight_norms(self, grad: Tensor, n: int) -> Tensor:
        pixels, positions = self._padded.shape[2:].numel(), grad.shape[2:].numel()
        by_pixels, by_patches = pixels**2, positions**2 * self.kernel.numel()  # the cost for each channel
        direct = positions * self.weight.numel()
        if len(grad) == n and min(by_pixels, by_patches) * self.input.shape[1] + positions**2 * grad.shape[1] < direct:
            if self._gram is None:
                self._gram = self._gram_by_pixels(grad.shape[2:]) if by_pixels < by_patches else _gram(self._patches)
            return _inner(self._gram, _gram(self._by_group(grad)), n)
        if len(grad) == n and not (_suits_onednn(grad, direct) and max(self.stride) == 1):
            return row_squares(self._by_group(grad).mT @ self._patches, n)
        pairs = zip(self._padded.chunk(n), grad.chunk(n), strict=True)
        return torch.stack([self._gradient(*pair).square_().sum() for pair in pairs])

    def _by_group(self, tensor: Tensor) -> Tensor:
        """(example and group, position, channel)."""
        return tensor.flatten(2).unflatten(1, (self.groups, -1)).flatten(0, 1).mT

    @cached_property
    def _patches(self) -> Tensor:
        """(example and group, position, entry of the patch). Channels come last, so the copy moves whole runs."""
        patches = self._padded
        for axis, (size, step, gap) in enumerate(zip(self.kernel, self.stride, self.dilation, strict=True)):
            patches = patches.unfold(2 + axis, gap * (size - 1) + 1, step)[..., ::gap]
        patches = patches.unflatten(1, (self.groups, -1)).movedim(2, -1)
        return patches.reshape(len(patches) * self.groups, -1, self.weight[0].numel())

    def _gram_by_pixels(self, shape: torch.Size) -> Tensor:
        """The inner product of two patches is a sum of those of their pixels, which can be taken an axis at a time."""
        gram = _gram(self._by_group(self._padded)).view(-1, *self._padded.shape[2:], *self._padded.shape[2:])
        for axis, (size, step, gap) in enumerate(zip(self.kernel, self.stride, self.dilation, strict=True)):
            index, terms = [slice(None)] * gram.ndim, []
            for start in range(0, size * gap, gap):
                index[1 + axis] = index[1 + axis + len(shape)] = slice(
                    start, start + step * (shape[axis] - 1) + 1, step
                )
                terms.append(gram[tuple(index)])
            gram = reduce(Tensor.add_, terms[1:], terms[0].clone())
        return gram

    def _gradient(self, padded: Tensor, grad: Tensor) -> Tensor:
        """The weight gradient of one example, by the kernel that training uses."""
        zeros, wanted = [0] * len(self.kernel), [False, True, False]
        options = self.stride, zeros, self.dilation, False, zeros, self.groups, wanted
        return torch.ops.aten.convolution_backward.default(grad, padded, self.weight, None, *options)[1]


class Embedding(Layer):
    def __init__(
        self,
        input: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> None:
        self.input, self.weight = input, weight
        self.padding = -1 if padding_idx is None else padding_idx % len(weight)
        self.batched = input.ndim >= 1 and max_norm is None and not scale_grad_by_freq

    def weight_norms(self, grad: Tensor, n: int) -> Tensor:
        tokens, g = self.input.reshape(n, -1, 1), self.rows(grad, n)
        same = (tokens == tokens.mT) & (tokens != self.padding)
        return _inner(same, _gram(g), n)


class Scale(Layer):
    """A normalisation layer, whose weight multiplies each feature of the normalised input."""

    normalized: Tensor

    def weight_norms(self, grad: Tensor, n: int) -> Tensor:
        return row_squares(self.rows(grad * self.normalized, n).sum(1), n)


class BatchNorm(Scale):
    def __init__(
        self,
        input: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> None:
        self.input, self.weight, self.bias, self.batched = input, weight, bias, not training
        self.statistics, self.eps = (running_mean, running_var), eps

    def rows(self, tensor: Tensor, n: int) -> Tensor:
        return super().rows(tensor.movedim(1, -1), n)

    @cached_property
    def normalized(self) -> Tensor:  # type: ignore[override]
        return F.batch_norm(self.input, *self.statistics, eps=self.eps)


class LayerNorm(Scale):
    linear = False

    def __init__(
        self,
        input: Tensor,
        normalized_shape: list[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> None:
        self.input, self.weight, self.bias, self.shape, self.eps = input, weight, bias, normalized_shape, eps
        self.batched = input.ndim > len(normalized_shape)

    def rows(self, tensor: Tensor, n: int) -> Tensor:
        return super().rows(tensor.flatten(-len(self.shape)), n)

    @cached_property
    def normalized(self) -> Tensor:  # type: ignore[override]
        return F.layer_norm(self.input, self.shape, eps=self.eps)


CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
LAYERS: dict[Any, Any] = {
    F.linear: Dense,
    F.embedding: Embedding,
    F.batch_norm: BatchNorm,
    F.layer_norm: LayerNorm,
    **dict.fromkeys(CONVOLUTIONS, Convolution),
}
