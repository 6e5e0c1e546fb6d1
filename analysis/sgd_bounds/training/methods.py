"""The training methods of Table 1. Each fills the gradients for one batch, and returns its loss."""

from collections.abc import Callable

import attrs
import torch
import torch.nn.functional as F
from scipy.special import betaincinv
from torch import Tensor, nn

from sgd_bounds.settings import choice, count, real, setting
from sgd_bounds.training.gmp import gmp_backward, scratch
from sgd_bounds.training.loop import Learner
from sgd_bounds.training.recipe import Recipe


def _backward(loss: Tensor) -> Tensor:
    loss.backward()
    return loss.detach()


def erm(model: nn.Module, inputs: Tensor, labels: Tensor, recipe: "Regularized") -> Tensor:
    """The plain loss. Dropout is this method on a network with dropout layers."""
    return _backward(F.cross_entropy(model(inputs), labels))


def label_smoothing(model: nn.Module, inputs: Tensor, labels: Tensor, recipe: "Regularized") -> Tensor:
    """Szegedy et al. (2016). Here the mass goes to the wrong classes only; PyTorch spreads it over all."""
    outputs = model(inputs)
    right = F.one_hot(labels, outputs.shape[1]).bool()
    targets = torch.where(right, 1 - recipe.smoothing, recipe.smoothing / (outputs.shape[1] - 1))
    return _backward(F.cross_entropy(outputs, targets))


def flooding(model: nn.Module, inputs: Tensor, labels: Tensor, recipe: "Regularized") -> Tensor:
    """Ishida et al. (2020): ascend whenever the batch's loss is below the flood level."""
    return _backward((F.cross_entropy(model(inputs), labels) - recipe.flood).abs() + recipe.flood)


def mixup(model: nn.Module, inputs: Tensor, labels: Tensor, recipe: "Regularized") -> Tensor:
    """Zhang et al. (2018), with one Beta(α, α) weight for each example: a quantile, so every α has the same draws."""
    level, other = torch.rand(len(labels), device=inputs.device), torch.randperm(len(labels), device=inputs.device)
    share = torch.from_numpy(betaincinv(recipe.alpha, recipe.alpha, level.cpu().double().numpy())).to(inputs)
    outputs = model(inputs[other].lerp(inputs, share.view(-1, 1, 1, 1)))
    own, others = (F.cross_entropy(outputs, y, reduction="none") for y in (labels, labels[other]))
    return _backward(others.lerp(own, share).mean())


def adversarial(model: nn.Module, inputs: Tensor, labels: Tensor, recipe: "Regularized") -> Tensor:
    """Goodfellow et al. (2015), from a random start: train on inputs moved one signed step uphill, within ε."""
    shift = torch.empty_like(inputs).uniform_(-recipe.epsilon, recipe.epsilon).requires_grad_()
    (slope,) = torch.autograd.grad(F.cross_entropy(model.eval()(inputs + shift), labels), shift)
    shift = (shift.detach() + recipe.epsilon * slope.sign()).clamp(-recipe.epsilon, recipe.epsilon)
    return erm(model.train(), inputs + shift, labels, recipe)


def amp(model: nn.Module, inputs: Tensor, labels: Tensor, recipe: "Regularized") -> Tensor:
    """Zheng et al. (2021): the gradient at the weights moved one step uphill, each tensor within a ball."""
    weights: list[Tensor] = list(model.parameters())
    slopes = torch.autograd.grad(F.cross_entropy(model(inputs), labels), weights)
    rates = (recipe.amp_radius / torch.stack(torch._foreach_norm(slopes))).clamp(max=recipe.amp_lr)
    moved = [weight.detach() + rate * slope for weight, rate, slope in zip(weights, rates, slopes, strict=True)]
    with scratch(model, weights) as (storage, reset_buffers):
        reset_buffers()
        torch._foreach_copy_(storage, moved)
        return erm(model, inputs, labels, recipe)


def gmp(model: nn.Module, inputs: Tensor, labels: Tensor, recipe: "Regularized") -> Tensor:
    return gmp_backward(model, F.cross_entropy, inputs, labels, recipe.rho, recipe.sigma, recipe.k)


METHODS: dict[str, Callable[..., Tensor]] = {
    method.__name__: method for method in (erm, label_smoothing, flooding, mixup, adversarial, amp, gmp)
}


@attrs.frozen(kw_only=True)
class Regularized(Recipe):
    """A recipe with a training method. The defaults are the published settings."""

    method: str = setting("erm", choice(*METHODS), "The training method.")
    smoothing: float = setting(0.2, real(0, 1), "Label smoothing: the mass moved to the wrong classes.")
    flood: float = setting(0.02, real(0, 10), "Flooding: the level of the loss.")
    alpha: float = setting(1.0, real(1e-3, 100), "MixUp: the weights are Beta(α, α); a small α mixes little.")
    epsilon: float = setting(1 / 255, real(0, 10), "Adversarial training: the most that a standardised pixel moves.")
    amp_radius: float = setting(0.1, real(0, 100, above=True), "AMP: the most that each tensor of weights moves.")
    amp_lr: float = setting(0.2, real(0, 100), "AMP: the rate of the uphill step.")
    rho: float = setting(0.5, real(0, 100), "GMP: the weight of the perturbed loss.")
    sigma: float = setting(0.03, real(0, 10), "GMP: the standard deviation of the noise.")
    k: int = setting(3, count(1, 100), "GMP: draws of noise in each step.")


class RegularizedLearner(Learner):
    recipe: Regularized

    def backward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return METHODS[self.recipe.method](self.model, inputs, labels, self.recipe)
