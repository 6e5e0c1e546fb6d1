import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sgd_bounds as sb
from sgd_bounds.measure import estimate as estimate_module
from sgd_bounds.measure import gradient_sensitivities, perturbed_losses, sensitivity


@pytest.fixture
def regression():
    """A linear model under squared loss, and its Hessian."""
    torch.manual_seed(0)
    x, y = torch.randn(300, 4).double() * torch.arange(1, 5), torch.randn(300, 1).double()
    ones = F.pad(x, (0, 1), value=1)
    return (nn.Linear(4, 1).double(), F.mse_loss, (x, y)), 2 * ones.T @ ones / len(x)


def test_flatness_of_a_quadratic_is_half_the_trace_times_the_variance(regression):
    problem, hessian = regression
    estimate = sb.flatness(*problem, sigma=0.3)
    assert abs(estimate.value - 0.3**2 * hessian.trace() / 2) < 4 * estimate.stderr <= 0.0401 * estimate.value


def test_sensitivity_of_a_quadratic_is_the_squared_hessian_times_the_variance(regression):
    problem, hessian = regression
    estimate = sb.gradient_sensitivity(*problem, sigma=0.3, rtol=0.1)
    assert abs(estimate.value - 0.3**2 * hessian.square().sum()) < 4 * estimate.stderr <= 0.401 * estimate.value


def test_no_noise_changes_nothing(regression):
    for measure in (sb.flatness, sb.gradient_sensitivity):
        assert measure(*regression[0], sigma=0) == sb.Estimate(0, 0)


def test_perturbed_moments_of_a_linear_model_are_those_of_a_gaussian(regression):
    (model, loss_fn, (x, y)), _ = regression
    table = perturbed_losses(model, loss_fn, (x, y), sigmas=[0, 0.5], draws=200)
    squared = (model(x) - y).detach().flatten() ** 2
    for s, row in table.iterrows():
        v = s**2 * (x.square().sum(1) + 1)
        assert row.loss == pytest.approx((squared + v).mean().item(), rel=0.02 if s else 1e-12)
        assert row.squared_loss == pytest.approx(
            (squared**2 + 6 * squared * v + 3 * v**2).mean().item(), rel=0.08 if s else 1e-12
        )
    assert table.error.isna().all()


@pytest.mark.parametrize(
    ("loss_fn", "encode", "outputs"),
    [
        (F.cross_entropy, lambda y: y, 2),
        (F.mse_loss, lambda y: F.one_hot(y).float(), 2),
        (F.binary_cross_entropy_with_logits, lambda y: y[:, None].float(), 1),
        (F.mse_loss, lambda y: 2.0 * y[:, None] - 1, 1),
    ],
)
def test_perturbed_error_of_a_linear_classifier_is_a_gaussian_tail(loss_fn, encode, outputs):
    torch.manual_seed(0)
    x = torch.randn(300, 3)
    y, model = (x[:, 0] + 0.3 * torch.randn(300) > 0).long(), nn.Linear(3, outputs, bias=False)
    model.weight.data = torch.tensor([[0.0, 0, 0], [1, 0, 0]])[-outputs:]
    table = perturbed_losses(model, loss_fn, (x, encode(y)), sigmas=[0, 0.5], draws=40)
    margins = x[:, 0] * (2 * y - 1)
    assert table.error[0] == pytest.approx((margins < 0).double().mean().item())
    assert table.error[0.5] == pytest.approx(
        torch.special.ndtr(-margins / (0.5 * outputs**0.5 * x.norm(dim=1))).mean().item(), abs=0.01
    )


def test_a_level_gets_the_same_draws_alone_as_in_a_grid(zoo):
    problem = zoo("strided convolution")[:3]
    grid = perturbed_losses(*problem, sigmas=[0, 0.05, 0.1], draws=3, seed=5)
    alone = sb.flatness(*problem, sigma=0.1, draws=3, seed=5)
    assert grid.loss[0.1] - grid.loss[0] == pytest.approx(alone.value)
    assert alone != sb.flatness(*problem, sigma=0.1, draws=3, seed=6)
    psi = gradient_sensitivities(*problem, sigmas=[0, 0.05, 0.1], draws=3, seed=5)
    assert psi[::2] == pytest.approx([0, sb.gradient_sensitivity(*problem, sigma=0.1, draws=3, seed=5).value])


def test_flatness_far_below_the_rounding_of_the_loss_says_so_in_its_error(regression):
    (model, loss_fn, data), hessian = regression
    estimate = sb.flatness(model.float(), loss_fn, data, sigma=1e-9, draws=8)
    assert estimate.stderr > 1e-18 * hessian.trace()
    assert abs(estimate.value) < 4 * estimate.stderr


@pytest.mark.parametrize(
    ("network", "measure", "options"),
    [
        ("tanh", sb.hessian_trace, {"rtol": 0.15}),
        ("tied", sb.hessian_trace, {"draws": 12}),
        ("relu", sb.flatness, {"sigma": 0.2, "draws": 12}),
        ("relu", sb.gradient_sensitivity, {"sigma": 0.2, "draws": 8}),
    ],
)
def test_the_standard_error_is_the_spread_over_seeds(zoo, network, measure, options):
    model, loss_fn, data, _ = zoo(network)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), 8)  # two parts of unequal size
    estimates = [measure(model, loss_fn, loader, seed=seed, **options) for seed in range(60)]
    reported = np.sqrt(np.mean([estimate.stderr**2 for estimate in estimates]))
    assert np.std([estimate.value for estimate in estimates], ddof=1) == pytest.approx(reported, rel=0.3)


@pytest.mark.parametrize(("first", "pays"), [(1.0, True), (0.0, False)])
def test_a_control_variate_sharpens_the_sensitivity_and_leaves_it_unbiased(first, pays, monkeypatch):
    monkeypatch.setattr(sensitivity, "FEW", 32)
    torch.manual_seed(0)
    x, model = torch.randn(256, 3).double() * torch.arange(1, 4), nn.Linear(3, 1, bias=False).double()
    x[:32] *= first  # examples that are all zero say nothing about the others
    problem, truth = (model, F.mse_loss, (x, x[:, :1])), 0.3**2 * (2 * x.T @ x / len(x)).square().sum().item()
    monkeypatch.setattr(estimate_module, "MOST_DRAWS", 16)
    estimates = [sb.gradient_sensitivity(*problem, sigma=0.3, seed=seed) for seed in range(40)]
    plain = [sb.gradient_sensitivity(*problem, sigma=0.3, seed=seed, draws=20) for seed in range(40)]
    values, reported = [x.value for x in estimates], np.sqrt(np.mean([x.stderr**2 for x in estimates]))
    assert abs(np.mean(values) - truth) < 4 * reported / 40**0.5
    assert np.std(values, ddof=1) == pytest.approx(reported, rel=0.35)
    assert (reported < 0.6 * np.sqrt(np.mean([x.stderr**2 for x in plain]))) == pays
