"""How much the endpoint gains, how low an error bound goes, what predicts the gap, and the supersample bounds."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import kendalltau

from sgd_bounds.bounds import formulas
from sgd_bounds.bounds.intervals import mean_interval
from sgd_bounds.bounds.pairs import Pairs
from sgd_bounds.bounds.supersample import Outcomes
from sgd_bounds.publish.evidence.deep_networks import distinct
from sgd_bounds.publish.runs import Point
from sgd_bounds.publish.theme import LABELS

GAIN = 50  # the endpoint bound should be this many times below Eq. 1
ERRORS = {"mnist": 0.05, "cifar10": 0.5}  # the error bound should be at most this
TAU = 0.8  # a predictor's mean rank correlation should be at least this
PUBLISHED = {"n": 75, "gap": 0.0835, "fcmi_bound": 0.2226}  # Harutyunyan et al., on 4 against 9
AGREE = 2**0.5

READ_TEST_DATA = ("trivial", "lemma3", "path_bound", "endpoint_bound")
PREDICTORS = {name: LABELS[name] for name in (*READ_TEST_DATA, "eq2")} | {
    "error_bound": "0-1 gap bound",
    "spread": "√(Q/n)",
    "curved_spread": "√(Q Tr H/n)",
    "dispersion": "λb ΣV/n",
}


def gains(points: list[Point], bounds: pd.DataFrame) -> pd.DataFrame:
    """At each distinct point of Figure 1, whose table is `bounds`: the endpoint bound against the others.

    `schedule` is the factor by which the best σ_t for each step would lower Eq. 1's first term, once linearised.
    `one_sample` is the endpoint bound with γ on the training data alone, which needs `condition` to hold.
    """
    wide, rows = bounds.set_index(["dataset", "varied", "x", "bound"]).sort_index(), []
    for point in distinct(points):
        own, V = wide.loc[tuple(point.labels.values())], point.pairs.per_step("V_sum")
        endpoint, pilot = own.loc["endpoint_bound"], point.pairs.subset(0).by_noise
        one = reported(point).by_noise.loc[(pilot.endpoint_bound + pilot.gamma_train).idxmin()]
        rows.append(
            point.labels
            | {"model": point.run.model, "gain": own.value.path_bound / endpoint.value}
            | {"over_trivial": endpoint.value / own.value.trivial, "over_gap": endpoint.value / own.value.gap}
            | {"flatness_share": endpoint.flatness_term / endpoint.value}
            | {"schedule": np.sqrt(V.mean()) / np.sqrt(V).mean()}
            | {"one_sample": (one.endpoint_bound + one.gamma_train) / endpoint.value, "condition": one.gamma_test >= 0}
        )
    return pd.DataFrame(rows)


def reported(point: Point) -> Pairs:
    """All pairs but the first, which is the pilot."""
    return point.pairs.subset(*range(1, len(point.records)))


def error_curves(pairs: Pairs) -> pd.DataFrame:
    """At each s > 0, the perturbed network's errors and their bounds."""
    table = pd.DataFrame({f"{x}_error": pairs.mean("perturbed_error", x, by="s") for x in ("train", "test")}).drop(0)
    size: dict[str, Any] = {"dimension": pairs.dimension, "s": table.index.to_numpy()}
    table["information"] = formulas.endpoint_information(pairs.Q, **size)
    invert = np.vectorize(partial(formulas.error_bound, n=pairs.n))
    path = formulas.path_information(pairs.lr**2 * pairs.per_step("V_sum"), **size)
    return table.assign(error_bound=invert(table.train_error, table.information), path=invert(table.train_error, path))


def error_bounds(points: list[Point]) -> pd.DataFrame:
    """For each network, with intervals over the reported pairs, at the noise levels that its pilot pair chose."""
    rows = []
    for point in points:
        pilot, pairs = error_curves(point.pairs.subset(0)), reported(point)
        s = pilot.error_bound.idxmin()
        cells = {name: (s, name) for name in ("error_bound", "test_error", "train_error", "information")}
        cells["path"] = pilot.path.idxmin(), "path"
        found = {name: pairs.interval(lambda x, cell=cell: error_curves(x).loc[cell]) for name, cell in cells.items()}  # type: ignore[misc]
        found["plain_error"] = pairs.interval(lambda x: x.mean("perturbed_error", "test", by="s")[0])
        travel = pairs.mean("layer_travel", by="part").get("filters", 0.0)
        about = point.labels | {"s": s, "Q": pairs.Q, "dimension": pairs.dimension, "travel": travel}
        rows += [about | {"quantity": name} | interval._asdict() for name, interval in found.items()]
    return pd.DataFrame(rows)


def error_bound(table: pd.DataFrame) -> dict[str, float]:
    """From `error_bounds`: the headline for each data set, which has every layer trained."""
    return dict(table[(table.quantity == "error_bound") & ~table.fixed][["dataset", "value"]].to_numpy())


def predictors(points: list[Point], *indices: int, bounds: bool = True) -> pd.DataFrame:
    """At each point, from these of its pairs, the gap and each of `PREDICTORS`. The first pair chooses every s.

    `error_bound` is given less the perturbed training error, which makes it a bound on a gap. Without `bounds`, the
    rigorous bounds on cross-entropy, which are slow to compute, are left out.
    """
    rows = {}
    for point in distinct(points):
        pilot, pairs, run = point.pairs.subset(0), point.pairs.subset(*indices), point.run
        row = {"gap": pairs.gap, "trivial": pairs.mean("loss", "test"), "eq2": pairs.eq2}
        for name in READ_TEST_DATA[1:] if bounds else []:
            s = point.pairs.chosen_noise(name)
            row[name] = pairs.by_noise[name][s] + pairs.by_noise.flatness[s]
        errors = error_curves(pairs).loc[error_curves(pilot).error_bound.idxmin()]
        rows[run] = row | {
            "error_bound": errors.error_bound - errors.train_error,
            "spread": np.sqrt(pairs.Q / run.n),
            "curved_spread": np.sqrt(pairs.Q * pairs.mean("hessian_trace") / run.n),
            "dispersion": run.lr * run.batch_size * pairs.per_step("V_sum").sum() / run.n,
        }
    return pd.DataFrame([point.labels | rows[point.run] for point in points])


def correlations(table: pd.DataFrame) -> pd.DataFrame:
    """From `predictors`: Kendall's τ with the gap, in a row for each predictor and a column for each sweep."""
    names = [name for name in PREDICTORS if name in table]
    return pd.DataFrame(
        {
            varied: {name: kendalltau(own[name], own.gap).statistic if len(own) > 1 else np.nan for name in names}
            for varied, own in table.groupby("varied", sort=False)
        }
    )


class Ranking(NamedTuple):
    chosen: str  # of the predictors that read no test data, the best on the pilot pairs
    tau: float  # its mean τ on the other pairs
    correlations: pd.DataFrame  # on the other pairs
    values: pd.DataFrame


def ranking(points: list[Point]) -> Ranking:
    """The five sweeps. A τ that has no value, because a predictor is constant, counts as zero."""
    pilot = correlations(predictors(points, 0, bounds=False)).drop("trivial").fillna(0)
    chosen, values = pilot.mean(axis=1).idxmax(), predictors(points, *range(1, len(points[0].records)))
    taus = correlations(values).fillna(0)
    return Ranking(chosen, float(taus.loc[chosen].mean()), taus, values)


def supersample_bounds(points: list[Point]) -> pd.DataFrame:
    """At each n, the gap and both CMI bounds, with intervals over supersamples.

    `shuffled` is the functional estimate with every network given another's mask. The true information is then zero,
    so all of it is the bias of estimating from few masks.
    """
    rows = []
    for point in points:
        each = []
        for found in map(outcomes, point.tables):
            shuffled = found._replace(coins=np.roll(found.coins, 1, 0)).bounds()["fcmi_bound"]
            wrong = np.take_along_axis(found.predictions != found.labels, found.coins[..., None], 2)
            each.append({"gap": found.gaps.mean(), **found.bounds(), "shuffled": shuffled, "train_error": wrong.mean()})
        rows += [
            point.labels | {"quantity": name} | mean_interval(x)._asdict() for name, x in pd.DataFrame(each).items()
        ]
    return pd.DataFrame(rows)


def outcomes(table: pd.DataFrame) -> Outcomes:
    values = {name: rows.value.to_numpy().astype(int) for name, rows in table.groupby("quantity") if name != "loss"}
    labels = values["label"].reshape(-1, 2)
    return Outcomes(labels, values["choice"].reshape(-1, len(labels)), values["prediction"].reshape(-1, *labels.shape))


def discrepancies(table: pd.DataFrame) -> pd.Series:
    """From `supersample_bounds`: how far each published number is from ours, in half-widths of our interval.

    The published ones are means over a few supersamples too. With equal sampling errors, they agree below `AGREE`.
    """
    own = table[table.n == PUBLISHED["n"]].set_index("quantity").loc[["gap", "fcmi_bound"]]
    return (own.index.map(PUBLISHED) - own.value).abs() / (own.high - own.value)
