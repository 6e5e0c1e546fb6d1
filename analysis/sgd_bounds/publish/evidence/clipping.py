"""Algorithm 1 against plain SGD and the two controls."""

import pandas as pd

from sgd_bounds.bounds.intervals import mean_interval
from sgd_bounds.experiments.clipping import ARMS
from sgd_bounds.publish.runs import Point

LABELS = {"plain": "Plain SGD", "clipped": "Clipping", "slow": "Lower rate", "stopped": "Early stopping"}


def rows(points: list[Point]) -> pd.DataFrame:
    """Every measurement, with its point's labels, its seed, its epoch and the name of its network."""
    tables = [
        table.assign(**point.labels, seed=seed, epoch=table.step / point.run.steps_per_epoch)
        for point in points
        for seed, table in enumerate(point.tables)
    ]
    table = pd.concat(tables, ignore_index=True)
    return table.assign(arm=table.twin.map(dict(enumerate(ARMS))))


def differences(points: list[Point]) -> pd.DataFrame:
    """Final test accuracy in percent, and clipping's paired advantage over each other network, with its interval."""
    final = rows(points).query("quantity == 'final_accuracy' and part == 'test'")
    found = []
    for (dataset, noise), own in final.groupby(["dataset", "label_noise"], sort=False):
        wide = 100 * own.pivot(index="seed", columns="arm", values="value")
        for arm in ARMS:
            labels = {"dataset": dataset, "label_noise": noise, "arm": arm}
            spread = {"accuracy": wide[arm].mean(), "deviation": wide[arm].std()}
            found.append(labels | spread | mean_interval(wide.clipped - wide[arm])._asdict())
    return pd.DataFrame(found)
