"""Table 1 as measured, and as published."""

import pandas as pd

from sgd_bounds.bounds.intervals import mean_interval
from sgd_bounds.experiments.perturbation import NOISE_GRID, ROWS
from sgd_bounds.publish.runs import Point

# Quoted from Table 1 of the talk: mean and standard deviation of the test accuracy in percent, over ten runs, on SVHN,
# CIFAR-10 and CIFAR-100. The rows other than GMP's also stand in Zheng et al. (CVPR 2021).
_QUOTED = {
    "erm": [(96.86, 0.060), (93.68, 0.193), (72.16, 0.297)],
    "dropout": [(97.04, 0.049), (93.78, 0.147), (72.28, 0.337)],
    "label_smoothing": [(96.93, 0.070), (93.71, 0.158), (72.51, 0.179)],
    "flooding": [(96.85, 0.085), (93.74, 0.145), (72.07, 0.271)],
    "mixup": [(96.91, 0.057), (94.52, 0.112), (73.19, 0.254)],
    "adversarial": [(97.06, 0.091), (93.51, 0.130), (70.88, 0.145)],
    "amp": [(97.27, 0.015), (94.35, 0.147), (74.40, 0.168)],
    "gmp3": [(97.18, 0.057), (94.33, 0.094), (74.45, 0.256)],
    "gmp10": [(97.09, 0.068), (94.45, 0.158), (75.09, 0.285)],
}
KEYS = {label: name for name, (label, _) in ROWS.items()}
PUBLISHED = pd.DataFrame(
    {"dataset": dataset, "method": ROWS[name][0], "accuracy": mean, "deviation": deviation}
    for name, cells in _QUOTED.items()
    for dataset, (mean, deviation) in zip(["svhn", "cifar10", "cifar100"], cells, strict=True)
)


def runs(points: list[Point]) -> pd.DataFrame:
    """One row for each run: its accuracies in percent, Hessian trace, flatness at the largest s, and cost."""
    found = []
    for point in points:
        for seed, record in enumerate(point.records):
            value = record.frame.groupby(["quantity", "part", "s"]).value.last()
            noisy = value["perturbed_loss", "train"]
            found.append(
                point.labels
                | {"seed": seed, "accuracy": 100 * value["accuracy", "test", 0]}
                | {"train_accuracy": 100 * value["accuracy", "train", 0], "trace": value["hessian_trace", "", 0]}
                | {"flatness": noisy[NOISE_GRID[-1]] - noisy[0], "seconds": record.about["cpu_seconds"]}
            )
    return pd.DataFrame(found)


def tuning(points: list[Point]) -> pd.DataFrame:
    """Each candidate's held-out accuracy in percent, and whether it is its method's best on that data set."""

    def accuracy(point: Point) -> float:
        return 100 * pd.concat(point.tables).query("quantity == 'accuracy' and part == 'held_out'").value.mean()

    table = pd.DataFrame(point.labels | {"accuracy": accuracy(point)} for point in points)
    return table.assign(best=table.index.isin(table.groupby(["dataset", "method"]).accuracy.idxmax()))


def against(table: pd.DataFrame, column: str, baseline: str = "ERM") -> pd.DataFrame:
    """From `runs`: each method's mean and spread, and its paired difference from `baseline` with an interval."""
    found = []
    for dataset, own in table.groupby("dataset", sort=False):
        wide = own.pivot(index="seed", columns="method", values=column)
        for method in own.method.unique() if baseline in wide else []:
            labels = {
                "dataset": dataset,
                "method": method,
                column: wide[method].mean(),
                "deviation": wide[method].std(),
            }
            found.append(labels | mean_interval(wide[method] - wide[baseline])._asdict())
    return pd.DataFrame(found, columns=["dataset", "method", column, "deviation", "value", "low", "high"])


def overall(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """As `against`, with every data set and seed as one repetition. The interval also covers how data sets differ."""
    return against(table.assign(seed=table.dataset + table.seed.astype(str), dataset="all"), column)


def orderings(table: pd.DataFrame) -> pd.DataFrame:
    """For every two methods, of which the published table puts `method` above `other`: what these runs say."""
    published = PUBLISHED.set_index(["dataset", "method"]).accuracy
    pairs = pd.concat([against(table, "accuracy", other).assign(other=other) for other in table.method.unique()])
    pairs = pairs[[published[x.dataset, x.method] > published[x.dataset, x.other] for x in pairs.itertuples()]]
    verdicts = ["holds" if x.low > 0 else "reversed" if x.high < 0 else "undecided" for x in pairs.itertuples()]
    return pairs.assign(verdict=verdicts)[["dataset", "method", "other", "value", "low", "high", "verdict"]]
