"""Every claim in the talk, with a verdict that is computed from the derivations and the measurements.

An empirical claim is tried in several settings. In each it holds (+1), fails (-1) or is undecided (0).
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits

from sgd_bounds.experiments.catalogue import DESIGNS
from sgd_bounds.experiments.shallow import ReLUSettings
from sgd_bounds.experiments.shallow_limits import ACTIVATIONS, sparsity
from sgd_bounds.publish import number, runs, span
from sgd_bounds.publish.evidence import clipping, deep_networks, double_descent, perturbation
from sgd_bounds.results.store import survey
from sgd_bounds.results.sweep import SweepError
from sgd_bounds.symbolic import Derivation, derive

MOST = 0.8  # supported or contradicted: at least this share of the settings say so
COMPETITIVE = 1.0  # points of accuracy by which k = 3 may trail k = 10


class Claim(NamedTuple):
    statement: str
    verdict: str
    evidence: str
    scale: str
    chapter: str


class Trial(NamedTuple):
    """The outcome in each setting, and the deciding number in words."""

    outcomes: Any
    evidence: str


def verdict(outcomes: Any) -> str:
    """
    >>> verdict([1, 1, 1, 1, 0]), verdict([-1]), verdict([1, -1]), verdict([])
    ('supported', 'contradicted', 'inconclusive', 'not run')
    """
    outcomes = np.asarray(outcomes)
    if not len(outcomes):
        return "not run"
    holds, fails = (outcomes > 0).mean(), (outcomes < 0).mean()
    return "supported" if holds >= MOST else "contradicted" if fails >= MOST else "inconclusive"


def _whether(holds: Any) -> np.ndarray:
    return np.where(holds, 1, -1)


def _sign(rows: pd.DataFrame, of: float = 0) -> np.ndarray:
    """On which side of a value each interval lies, if on either."""
    return (rows.low > of).to_numpy(int) - (rows.high < of).to_numpy(int)


_DERIVED = {
    "lemma-1": ("Lemma 1: mutual information bounds the gap.", "01_information_bound"),
    "lemma-2": ("Lemma 2: Donsker and Varadhan's formula.", "01_information_bound"),
    "decomposition": ("The gap is the auxiliary weights' gap plus a flatness term.", "03_auxiliary_process"),
    "lemma-3": ("Lemma 3: the bound of Neu et al.", "03_auxiliary_process"),
    "lemma-4": ("Lemma 4: what one noisy step can reveal.", "03_auxiliary_process"),
    "eq-1": ("Theorem 1, Eq. 1: trajectory and flatness bound the gap.", "04_main_theorem"),
    "eq-2": ("Theorem 1, Eq. 2: the closed form at the best noise level.", "04_main_theorem"),
    "theorem-2": ("Theorem 2: the bound for linear networks.", "05_linear"),
    "theorem-3": ("Theorem 3: the bound for two-layer ReLU networks.", "06_relu"),
}


def _statuses(result: Derivation) -> Iterator[str]:
    """The status of every step, with each result that it cites opened up."""
    for step in result.steps:
        yield from _statuses(step.uses) if isinstance(step.uses, Derivation) else [step.status]


def derived() -> Iterator[Claim]:
    for name, (statement, chapter) in _DERIVED.items():
        result = derive(name)
        counts = pd.Series(_statuses(result)).value_counts()
        steps = ", ".join(f"{count} {status}" for status, count in counts.items())
        yield Claim(statement, result.verdict, f"Steps, down to the elementary rules: {steps}.", "Symbolic.", chapter)


def _sparse_activation(profile: str) -> Claim:
    statement = "Sparsely activated ReLU networks generalize better."
    if profile == "quick":
        return Claim(statement, verdict([]), "The quick profile supports nothing.", "", "06_relu")
    images, labels = load_digits(return_X_y=True)
    keep = np.isin(labels, (4, 9))
    x, y = torch.tensor(images[keep]).float(), torch.tensor(labels[keep] == 9).float()
    sphere = attrs.evolve(ReLUSettings().ensemble(), runs=200)

    def digits(random: Any, count: int, input_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
        rows = random.integers(len(y), count)
        return torch.nn.functional.normalize(x[rows]), 2 * y[rows] - 1

    problems = {"the sphere": sphere, "digits": attrs.evolve(sphere, law=digits, input_dim=x.shape[1], runs=100)}
    rows = pd.concat(sparsity(ensemble)[1].assign(data=name) for name, ensemble in problems.items())
    rows = rows[(rows.quantity == "gap_ratio") & (rows.start_active == ACTIVATIONS[-1])]
    ratios = ", ".join(f"{number(x.value, 2)} on {x.data} at {x.comparison}" for x in rows.itertuples())
    sizes = " and ".join(f"{ensemble.runs} on {name}" for name, ensemble in problems.items())
    scale = f"Chapter 6's network and settings, also on scikit-learn's digits 4 and 9. Runs at each level: {sizes}."
    return Claim(statement, verdict(-_sign(rows, 1)), f"Sparsest gap over densest: {ratios}.", scale, "06_relu")


def _deep_networks(points: list[runs.Point]) -> Iterator[Trial]:
    table = deep_networks.figure_1(deep_networks.distinct(points))
    wide = table.pivot(index=["dataset", "varied", "x"], columns="bound")
    for other, side, words in [("gap", 1, "the gap"), ("trivial", -1, "the test loss")]:
        above = (wide.low.eq2 > wide.high[other]).to_numpy(int) - (wide.high.eq2 < wide.low[other]).to_numpy(int)
        yield Trial(side * above, f"Eq. 2 is {span(wide.value.eq2 / wide.value[other])} times {words}.")
    trends = deep_networks.trends(deep_networks.figure_1(points))
    for varied in ("label_noise", "width"):
        tau = trends[trends.varied == varied].tau
        outcomes = (tau >= deep_networks.FOLLOWS).to_numpy(int) - (tau <= 0).to_numpy(int)
        yield Trial(outcomes, f"Kendall's τ is {' and '.join(f'{x:.1f}' for x in tau)}.")
    remarks, close = deep_networks.remarks(points), deep_networks.CLOSE
    ratio = remarks.lemma3_over_eq1
    yield Trial(_whether(ratio > 1), f"Lemma 3's first term is {span(ratio)} times Eq. 1's.")
    share = remarks.sensitivity_share
    yield Trial(_whether(share > 0.5), f"Ψ is {share.min():.0%} to {share.max():.0%} of Lemma 3's sum.")
    low, high = remarks.population_over_square, remarks.population_over_V  # the talk's V lies between these two
    outcomes = ((high <= close) & (low >= 1 / close)).to_numpy(int) - ((low > close) | (high < 1 / close)).to_numpy(int)
    yield Trial(outcomes, f"Late in training, Ṽ is {span(low)} times an upper bound on V.")
    ratio = pd.Series(
        [x.pairs.single_run_dispersion.sum() / x.pairs.per_step("V_sum").sum() for x in deep_networks.distinct(points)]
    )
    yield Trial(_whether(ratio.between(1 / close, close)), f"One run gives {span(ratio)} times the twins' sum of V.")
    chosen = deep_networks.at_eq2_noise(deep_networks.flatness(points))
    rise = chosen.rename(columns={"gamma_test_low": "low", "gamma_test_high": "high"})
    yield Trial(
        _sign(rise), f"Near Eq. 2's noise level the test loss rises by at least {number(rise.gamma_test.min(), 2)}."
    )


def _double_descent(points: list[runs.Point]) -> Iterator[Trial]:
    phases = pd.DataFrame(double_descent.phases(point) for point in points)
    phases = phases[phases.label_noise > 0]
    for name, verb in [("first_descent", "falls"), ("rise", "rises"), ("second_descent", "falls")]:
        yield Trial(_whether(phases[f"has_{name}"]), f"It {verb} by a factor of {span(phases[name])}.")
    ratio = phases.rise_begins / phases.fitting_begins
    words = (
        f"It begins at a median {number(ratio.median(), 2)} times the epoch at which wrong labels start being fitted"
    )
    other = f"read on a linear scale, a test chosen later, they coincide in {phases.steep_together.sum()} settings"
    yield Trial(_whether(phases.together), f"{words} ({other}).")


def _clipping(points: list[runs.Point]) -> Iterator[Trial]:
    rows = clipping.differences(points).query("arm == 'plain'")
    yield Trial(_sign(rows), f"It leads plain SGD by {span(rows.value)} points.")


def _perturbation(points: list[runs.Point]) -> Iterator[Trial]:
    results = perturbation.runs(points)
    rows = perturbation.against(results, "accuracy").query("method in ('GMP³', 'GMP¹⁰')")
    yield Trial(_sign(rows), f"It leads ERM by {span(rows.value)} points.")
    rows = perturbation.against(results, "accuracy", "GMP¹⁰").query("method == 'GMP³'")
    yield Trial(_sign(rows, -COMPETITIVE), f"k = 3 leads k = 10 by {span(rows.value)} points.")
    rows = perturbation.orderings(results)
    yield Trial(_sign(rows), f"{(rows.verdict == 'undecided').sum()} of the orderings cannot be decided.")


_MEASURED = {  # for each experiment: its chapter, its trials, and the claim that each of them tries
    "deep_networks": (
        "07_deep_networks",
        _deep_networks,
        [
            "Figure 1: the estimated bound lies above the gap.",
            "The bound is not vacuous, as the talk's opening hopes.",
            "Figure 1: the bound follows the gap across label noise.",
            "Figure 1: the bound follows the gap across widths.",
            "Theorem 1 is tighter than Lemma 3.",
            "Lemma 3 is loose because its sensitivity Ψ sees all the noise so far.",
            "The two dispersions are close near a minimum.",
            "Eq. 2 is easy to compute: one run gives its trajectory term.",
            "Noise on the weights does not lower the population risk.",
        ],
    ),
    "double_descent": (
        "08_double_descent",
        _double_descent,
        [
            "Under label noise, the dispersion first descends.",
            "The dispersion then rises to a peak.",
            "After its peak the dispersion descends again.",
            "The dispersion begins to rise at the start of memorisation.",
        ],
    ),
    "clipping": ("09_clipping", _clipping, ["Dynamic clipping improves test accuracy under label noise."]),
    "perturbation": (
        "10_perturbation",
        _perturbation,
        [
            "GMP improves on plain training.",
            "GMP is competitive with k = 3.",
            "Table 1: the methods rank as published.",
        ],
    ),
}


def judged(experiment: str, points: list[runs.Point]) -> Iterator[Claim]:
    """The claims that rest on one experiment, tried on these measurements."""
    chapter, trials, statements = _MEASURED[experiment]
    scale = runs.scale(points, "repetitions")
    for statement, (outcomes, evidence) in zip(statements, trials(points), strict=True):
        tally = f"It holds in {(outcomes > 0).sum()} of {len(outcomes)} settings, and fails in {(outcomes < 0).sum()}."
        yield Claim(statement, verdict(outcomes), f"{evidence} {tally}", scale, chapter)


def measured(experiment: str, profile: str) -> list[Claim]:
    """This never trains. Without all of an experiment's runs on real data, its claims are not run."""
    chapter, _, statements = _MEASURED[experiment]
    design = DESIGNS[experiment](profile=profile)
    why = "The quick profile supports nothing."
    if not any(run.synthetic for run in design.runs()):
        found = {run: x.record for run, x in survey(design.experiment, design.runs()).items() if x.record}
        why = f"{len(found)} of its {len(design.runs())} runs exist. To measure it: `{design.command()}`."
        if len(found) == len(design.runs()):
            try:
                return list(judged(experiment, runs.points(design, found)))
            except SweepError as error:
                why = str(error)
    return [Claim(statement, verdict([]), why, "", chapter) for statement in statements]


def claims(profile: str = "laptop") -> list[Claim]:
    empirical = [claim for experiment in _MEASURED for claim in measured(experiment, profile)]
    return [*derived(), _sparse_activation(profile), *empirical]
