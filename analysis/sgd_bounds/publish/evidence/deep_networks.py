"""Figure 1, the talk's two remarks on Lemma 3, and the two assumptions behind Eq. 2."""

import numpy as np
import pandas as pd
from scipy.stats import kendalltau

from sgd_bounds.bounds import formulas
from sgd_bounds.bounds.intervals import mean_interval
from sgd_bounds.bounds.pairs import Pairs
from sgd_bounds.publish.runs import Point

CLOSE = 2  # two dispersions, or a Taylor term and the truth, are close when they are within this factor
FOLLOWS = 0.6  # a bound follows the gap along a panel when Kendall's τ is at least this
LAST = 0.1  # "near a minimum" is this last fraction of training


def figure_1(points: list[Point]) -> pd.DataFrame:
    """The gap and every bound at each point."""
    bounds = {point.run: point.pairs.bounds().reset_index() for point in distinct(points)}
    return pd.concat([bounds[point.run].assign(**point.labels) for point in points], ignore_index=True)


def distinct(points: list[Point]) -> list[Point]:
    """The two sweeps of Figure 1 cross at one point. Count it once."""
    return list({point.run: point for point in points}.values())


def trends(table: pd.DataFrame) -> pd.DataFrame:
    """For each panel of Figure 1, how far Eq. 2 lies above the gap, and whether it ranks the points as the gap does."""
    rows = []
    for (dataset, varied), panel in table.groupby(["dataset", "varied"], sort=False):
        wide = panel.pivot(index="x", columns="bound")
        ratio = wide.value.eq2 / wide.value.gap
        tau = kendalltau(wide.value.eq2, wide.value.gap).statistic if len(wide) > 1 else np.nan
        rows.append([dataset, varied, ratio.min(), ratio.max(), (wide.low.eq2 > wide.high.gap).all(), tau])
    return pd.DataFrame(rows, columns=["dataset", "varied", "least_ratio", "most_ratio", "above", "tau"])


def over_training(pairs: Pairs, s: float) -> pd.DataFrame:
    """At each step: the dispersions, Ψ, and the first terms of Eq. 1 and Lemma 3 had training stopped, for R = 1."""
    sigma, V, psi = s / np.sqrt(pairs.steps), pairs.per_step("V_sum"), pairs.sensitivity(s)
    information = formulas.endpoint_information(pairs.lr**2 * V, dimension=pairs.dimension, s=sigma).cumsum()
    trajectory = pairs.lr**2 * (psi + pairs.population_dispersion).cumsum()
    columns = {
        "V": V,
        "squared_gradient": pairs.per_step("squared_gradient_sum"),
        "single_run": pairs.single_run_dispersion,
        "population": pairs.population_dispersion,
        "sensitivity": psi,
        "path_bound": formulas.information_term(information, n=pairs.n, R=1),
        "lemma3": formulas.lemma3_term(trajectory, steps=1, n=pairs.n, R=1, s=sigma),
    }
    return pd.DataFrame(columns, pd.RangeIndex(1, pairs.steps + 1, name="step"))


def remarks(points: list[Point]) -> pd.DataFrame:
    """At each point, and at the s that its first pair finds best for Eq. 1: what separates Lemma 3 from Eq. 1."""
    rows = []
    for point in distinct(points):
        s = point.pairs.chosen_noise("path_bound")
        steps = over_training(point.pairs, s)
        late = steps.tail(max(1, round(LAST * len(steps)))).mean()
        rows.append(
            point.labels
            | {"s": s, "lemma3_over_eq1": steps.lemma3.iloc[-1] / steps.path_bound.iloc[-1]}
            | {"sensitivity_share": steps.sensitivity.sum() / (steps.sensitivity + steps.population).sum()}
            | {"single_run_over_V": late.single_run / late.V, "population_over_V": late.population / late.V}
            | {"population_over_square": late.population / late.squared_gradient}
        )
    return pd.DataFrame(rows)


def flatness(points: list[Point]) -> pd.DataFrame:
    """At each point and s: the Taylor term, and γ on training and on test data with intervals over pairs."""
    tables = []
    for point in distinct(points):
        pairs = point.pairs
        table = pairs.by_noise[["taylor", "gamma_train", "gamma_test"]].assign(eq2_noise=pairs.eq2_noise)
        for name in ("gamma_train", "gamma_test"):
            each = np.array([pairs.subset(i).by_noise[name] for i in range(len(pairs.tables))])
            table[[f"{name}_low", f"{name}_high"]] = [mean_interval(values)[1:] for values in each.T]
        tables.append(table.reset_index().assign(**point.labels))
    return pd.concat(tables, ignore_index=True)


def at_eq2_noise(table: pd.DataFrame) -> pd.DataFrame:
    """From `flatness`, each point's row at the largest measured s that is not above the one that Eq. 2 takes."""
    usable = table[table.s <= table.eq2_noise.clip(lower=table.s.min())]
    return usable.groupby(["dataset", "varied", "x"], sort=False).tail(1)
