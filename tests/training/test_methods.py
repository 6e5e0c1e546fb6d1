"""Each baseline of Table 1, and the loop, against the same thing written another way."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sgd_bounds.training import methods
from sgd_bounds.training.loop import Learner, augment
from sgd_bounds.training.methods import Regularized
from sgd_bounds.training.recipe import Recipe

CPU = torch.device("cpu")


@pytest.fixture
def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 5)).double()
    return model, torch.randn(8, 3, 4, 4).double(), torch.randint(5, (8,))


def applied(method, model, inputs, labels, **settings):
    """The network after the method's backward pass, and the inputs of its last forward pass."""
    own, seen = copy.deepcopy(model), []
    own.register_forward_pre_hook(lambda module, args: seen.append(args[0].detach()))
    method(own, inputs, labels, Regularized(**settings))
    return own, seen[-1]


def assert_gradient(own, model, loss):
    expected = torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close([weight.grad for weight in own.parameters()], list(expected), rtol=1e-5, atol=1e-7)


def test_label_smoothing_is_pytorchs_with_the_mass_rescaled(problem):
    model, inputs, labels = problem
    own, _ = applied(methods.label_smoothing, *problem, smoothing=0.2)
    assert_gradient(own, model, F.cross_entropy(model(inputs), labels, label_smoothing=0.2 * 5 / 4))


@pytest.mark.parametrize(("flood", "sign"), [(0.02, 1), (9, -1)])
def test_flooding_descends_above_its_level_and_ascends_below(problem, flood, sign):
    model, inputs, labels = problem
    own, _ = applied(methods.flooding, *problem, flood=flood)
    assert_gradient(own, model, sign * F.cross_entropy(model(inputs), labels))


def test_mixup_mixes_labels_as_it_mixes_inputs():
    labels = torch.arange(12)
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 12))
    own, seen = applied(methods.mixup, model, F.one_hot(labels).float().view(12, 3, 2, 2), labels)
    mixed = seen.flatten(1)  # each input was its own label, so the mixed input is the mixed label
    assert len(mixed.diagonal().unique()) > 6 and ((mixed > 0).sum(1) <= 2).all()
    assert_gradient(own, model, F.cross_entropy(model(seen), mixed))


@pytest.mark.parametrize("alpha", [0.1, 1])
def test_mixup_weights_have_the_variance_of_their_beta_law(alpha):
    torch.manual_seed(0)
    inputs, labels = torch.eye(1000).view(1000, 1, 1, 1000), torch.zeros(1000).long()
    _, seen = applied(methods.mixup, nn.Sequential(nn.Flatten(), nn.Linear(1000, 2)), inputs, labels, alpha=alpha)
    assert seen.flatten(1).diagonal().var().item() == pytest.approx(1 / (4 * (2 * alpha + 1)), rel=0.1)


def test_adversarial_inputs_lie_uphill_within_epsilon(problem):
    model, inputs, labels = problem
    own, seen = applied(methods.adversarial, *problem, epsilon=1e-6)
    (slope,) = torch.autograd.grad(F.cross_entropy(model.eval()(inputs.requires_grad_()), labels), inputs)
    shift = (seen - inputs.detach()) / 1e-6
    assert shift.abs().max() == pytest.approx(1) and (shift * slope >= 0).all()
    assert 0.35 < (shift.abs() < 0.999).double().mean() < 0.65  # the random start leaves half short of the edge
    assert own.training and own[1].num_batches_tracked == 1
    assert_gradient(own, model, F.cross_entropy(model.train()(seen), labels))


def test_amp_takes_the_gradient_one_projected_step_uphill(problem):
    model, inputs, labels = problem
    own, _ = applied(methods.amp, *problem, amp_radius=0.1, amp_lr=0.2)
    F.cross_entropy(model(inputs), labels).backward()
    torch.testing.assert_close(own.state_dict(), model.state_dict())
    steps = [0.2 * weight.grad for weight in model.parameters()]
    assert min(step.norm() for step in steps) < 0.1 < max(step.norm() for step in steps)
    for weight, step in zip(model.parameters(), steps, strict=True):
        weight.data += step if step.norm() <= 0.1 else 0.1 * step / step.norm()
    assert_gradient(own, model, F.cross_entropy(model(inputs), labels))


def test_vgg16_has_sixteen_layers_and_dropout_after_every_relu():
    layers = list(Recipe(dataset="cifar10", model="vgg16", width=2, dropout=0.1).network(CPU))
    assert sum(isinstance(layer, nn.Conv2d | nn.Linear) for layer in layers) == 16
    assert [b.p for a, b in zip(layers, layers[1:], strict=False) if isinstance(a, nn.ReLU)] == [0.1] * 15


def test_the_loop_is_pytorchs_nesterov_sgd_with_its_step_schedule():
    recipe = Recipe(
        synthetic=True, n=30, batch_size=30, epochs=8, momentum=0.9, weight_decay=0.01, max_norm=0.5, schedule="steps"
    )
    (sample,) = recipe.samples("train", CPU, size=30)
    learner, model = Learner(recipe, sample), recipe.network(CPU)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01, nesterov=True)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 6])
    for epoch in range(8):
        list(learner.epoch(epoch))
        optimizer.zero_grad()
        F.cross_entropy(model(sample.inputs), sample.labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step(), schedule.step()
    torch.testing.assert_close(learner.model.state_dict(), model.state_dict())


def test_augmentation_gives_every_shift_and_mirror_and_nothing_else():
    torch.manual_seed(0)
    image = torch.rand(3, 4, 5)
    padded = F.pad(image, [1] * 4)
    crops = [padded[:, i : i + 4, j : j + 5] for i in range(3) for j in range(3)]
    possible = torch.stack(crops + [crop.flip(2) for crop in crops])
    assert torch.equal(augment(image.expand(400, 3, 4, 5), 1, True).unique(dim=0), possible.unique(dim=0))


def test_twins_get_disjoint_data_and_label_noise_at_its_rate():
    a, b = Recipe(synthetic=True, n=300, label_noise=0.5).samples("train", CPU, size=300, count=2)
    assert len(torch.cat([a.inputs, b.inputs]).unique(dim=0)) == 600
    assert torch.cat([a.mislabelled, b.mislabelled]).float().mean() == pytest.approx(0.45, abs=0.06)
