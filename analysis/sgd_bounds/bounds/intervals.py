"""Standard errors and 95% confidence intervals, from independent repetitions."""

from typing import Any, NamedTuple

import numpy as np
from scipy import stats


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def margin(stderr: Any, repetitions: int) -> Any:
    """Half the width of Student's interval. It is NaN for a single repetition."""
    return stats.t.ppf(0.975, repetitions - 1) * stderr


def mean_interval(values: Any) -> Interval:
    """
    >>> [round(x, 2) for x in mean_interval([1.0, 2.0, 3.0])]
    [2.0, -0.48, 4.48]
    """
    values = np.asarray(values, dtype=float)
    half = margin(stats.sem(values), len(values)) if len(values) > 1 else np.nan
    return Interval(float(values.mean()), float(values.mean() - half), float(values.mean() + half))


def jackknife(left_out: Any) -> Any:
    """The standard error of a statistic, from its values (in rows) with each repetition left out in turn.

    >>> float(jackknife(np.array([3.0, 1.0])))  # the mean of 1 and 3
    1.0
    """
    return left_out.std(axis=0, ddof=0) * ((len(left_out) - 1) ** 0.5 if len(left_out) > 1 else np.nan)
