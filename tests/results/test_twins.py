"""The stored quantities, and the bounds made from them, against plain PyTorch."""

import attrs
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector

from sgd_bounds.bounds.intervals import mean_interval
from sgd_bounds.bounds.pairs import Pairs
from sgd_bounds.experiments.catalogue import DESIGNS
from sgd_bounds.experiments.clipping import Arms, Clipping
from sgd_bounds.experiments.twins import TWINS, Pair
from sgd_bounds.training.loop import Learner
from sgd_bounds.training.methods import RegularizedLearner

CPU = torch.device("cpu")
RUN = Pair(
    synthetic=True, n=40, batch_size=10, epochs=6, width=5, lr=0.02, label_noise=0.3, test_size=20, probe_size=20
)


def gradient(model, inputs, labels):
    return parameters_to_vector(torch.autograd.grad(F.cross_entropy(model(inputs), labels), list(model.parameters())))


@pytest.fixture(scope="module")
def plain():
    """Both twins by a plain loop: their gradients and losses at each step, final networks and data."""
    twins = []
    for sample in RUN.samples("train", CPU, size=RUN.n, count=2):
        model, gradients, losses = RUN.network(CPU), [], []
        optimizer = torch.optim.SGD(model.parameters(), RUN.lr)
        for epoch in range(RUN.epochs):
            for rows in torch.randperm(RUN.n, generator=RUN.generator("order", epoch)).view(-1, 10):
                optimizer.zero_grad()
                losses.append(F.cross_entropy(model(sample.inputs[rows]), sample.labels[rows], reduction="none"))
                losses[-1].mean().backward()
                gradients.append(parameters_to_vector(weight.grad for weight in model.parameters()))
                optimizer.step()
        losses.append(F.cross_entropy(model(sample.inputs), sample.labels, reduction="none"))
        twins.append((torch.stack(gradients), torch.cat(losses).detach(), model, sample))
    return twins


@pytest.fixture(scope="module")
def tables():
    return [TWINS.run(attrs.evolve(RUN, replicate=i), CPU) for i in range(3)]


@pytest.fixture
def first(tables):
    return Pairs(tables[:1], n=RUN.n, lr=RUN.lr)


def test_dispersion_q_and_r_are_those_of_a_plain_loop(first, plain):
    (a, losses_a, model_a, _), (b, losses_b, model_b, _) = plain
    V = (a - b).square().sum(1).numpy() / 2
    assert first.per_step("V_sum").reshape(6, 4).sum(1) == pytest.approx(V.reshape(6, 4).sum(1), rel=1e-4)
    assert first.per_step("squared_gradient_sum").sum() == pytest.approx(a.square().sum().item(), rel=1e-4)
    apart = parameters_to_vector(model_a.parameters()) - parameters_to_vector(model_b.parameters())
    assert pytest.approx(apart.square().sum().item() / 2, rel=1e-4) == first.Q
    assert first.R_range == pytest.approx((np.ptp(losses_a.numpy()) + np.ptp(losses_b.numpy())) / 4, rel=1e-4)
    assert (first.dimension, first.steps) == (len(apart), 24)


def test_the_offset_is_the_inner_product_of_two_held_out_halves(first, plain):
    *_, model, sample = plain[0]
    (test,) = RUN.samples("test", CPU, size=20)
    own = gradient(model, sample.inputs, sample.labels)
    a, b = (own - gradient(model, x, y) for x, y in zip(test.inputs.chunk(2), test.labels.chunk(2), strict=True))
    assert first.mean("gradient_offset", by="step")[24] == pytest.approx((a @ b).item(), rel=1e-3)


def test_bounds_follow_their_printed_formulas(first, plain):
    V = (plain[0][0] - plain[1][0]).square().sum(1).double().numpy() / 2
    cube = first.R_range**2 * RUN.lr**2 * 24 / 40 * V.sum() * first.mean("hessian_trace")
    assert first.eq2 == pytest.approx(1.5 * cube ** (1 / 3), rel=1e-4)
    for s, at in first.by_noise.iterrows():
        D = first.dimension
        eq1 = np.sqrt(at.R**2 * D / 40 * np.log1p(RUN.lr**2 * V / (D * s**2 / 24)).sum())
        assert eq1 * (1 - 1e-4) <= at.path_bound <= eq1 * 1.05  # spreading V over an epoch can only raise it
        assert at.endpoint_bound == pytest.approx(np.sqrt(at.R**2 * D / 40 * np.log1p(first.Q / (D * s**2))))
        assert at.endpoint_bound < at.path_bound


def test_sensitivity_interpolates_a_power_law_exactly(tables):
    table = tables[0].copy()
    own = table.quantity == "sensitivity"
    table.loc[own, "value"] = 7 * table.s[own] ** 2
    assert Pairs([table], n=40, lr=0.02).sensitivity(0.1) == pytest.approx(7 * 0.01 * np.arange(24) / 24)


def test_the_pair_that_chooses_s_is_not_reported(tables):
    pairs = Pairs(tables, n=40, lr=0.02)
    chosen = pairs.bounds().loc["endpoint_bound"]
    pilot, others = (Pairs(part, n=40, lr=0.02).by_noise for part in (tables[:1], tables[1:]))
    assert chosen.s == (pilot.endpoint_bound + pilot.flatness).idxmin()
    assert chosen.value == pytest.approx((others.endpoint_bound + others.flatness)[chosen.s])


def test_the_jackknife_of_a_mean_is_students_interval(tables):
    negative = [-Pairs([table], n=40, lr=0.02).Q for table in tables]
    assert Pairs(tables, n=40, lr=0.02).interval(lambda pairs: -pairs.Q) == pytest.approx(mean_interval(negative))


def test_twins_share_their_dropout_masks():
    run = attrs.evolve(RUN, dropout=0.5)
    (sample,) = run.samples("train", CPU, size=run.n)
    for a, b in zip(Learner(run, sample).epoch(0), Learner(run, sample).epoch(0), strict=True):
        assert torch.equal(a, b)


def test_the_slow_control_matches_the_clipped_step_and_plain_is_the_first_twin(first):
    shared = {name: getattr(RUN, name) for name in attrs.fields_dict(Arms) if hasattr(RUN, name)}
    table = Clipping.experiment.run(Arms(**shared, start_epoch=2), CPU)
    lengths = table[table.quantity == "step_length"].pivot(index="step", columns="twin", values="value").iloc[3:]
    assert lengths[2].to_numpy() == pytest.approx(lengths[1], rel=0.25) and (lengths[1] < lengths[0]).all()
    accuracy = table.query("quantity == 'final_accuracy' and twin == 0 and part == 'test'").value.item()
    assert accuracy == pytest.approx(
        1 - first.tables[0].query("quantity == 'error' and twin == 0 and part == 'test'").value.item()
    )


@pytest.mark.parametrize(
    ("name", "dataset", "weights"),
    [
        ("deep_networks", "mnist", 407_050),
        ("deep_networks", "cifar10", 20_323_146),
        ("perturbation", "cifar10", 33_642_442),
    ],
)
def test_the_paper_profile_has_the_published_network_and_steps(name, dataset, weights):
    run = DESIGNS[name](profile="paper", datasets=dataset).points()[-1][1][0]
    assert run.weights == weights
    run = attrs.evolve(
        run, synthetic=True, n=4, batch_size=4, lr=run.lr / 100, **{"k": 1} if name == "perturbation" else {}
    )
    learner = (RegularizedLearner if name == "perturbation" else Learner)(run, *run.samples("train", CPU, size=4))
    before = [weight.clone() for weight in learner.weights]
    assert next(learner.epoch(0)).isfinite().all()
    assert not any(torch.equal(a, b) for a, b in zip(before, learner.weights, strict=True) if a.ndim > 1)
