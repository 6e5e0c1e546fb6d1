"""Every bound at one setting, from the measurements on a few pairs of twin networks."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sgd_bounds.bounds import formulas
from sgd_bounds.bounds.intervals import Interval, jackknife, margin


class Pairs:
    """Independent pairs trained with the same settings. Each quantity is averaged over them before any formula."""

    def __init__(self, tables: Sequence[pd.DataFrame], *, n: int, lr: float) -> None:
        self.tables, self.n, self.lr = list(tables), n, lr
        self._rows = dict(tuple(pd.concat(self.tables).groupby("quantity")))
        self._subsets: dict[tuple[int, ...], Pairs] = {}

    def subset(self, *indices: int) -> "Pairs":
        if indices not in self._subsets:
            self._subsets[indices] = Pairs([self.tables[i] for i in indices], n=self.n, lr=self.lr)
        return self._subsets[indices]

    def has(self, quantity: str, part: str) -> bool:
        return quantity in self._rows and bool((self._rows[quantity].part == part).any())

    def mean(self, quantity: str, part: str | None = None, *, by: Any = None) -> Any:
        """The mean of a quantity over pairs and twins: a number, or a Series over the columns `by`."""
        rows = self._rows[quantity]
        rows = rows if part is None else rows[rows.part == part]
        return rows.groupby(by).value.mean() if by else float(rows.value.mean())

    def interval(self, statistic: Callable[["Pairs"], float]) -> Interval:
        """The jackknife over pairs, with Student's quantile, on a log scale if the statistic is positive."""
        everyone, value = range(len(self.tables)), statistic(self)
        others = np.array([statistic(self.subset(*(j for j in everyone if j != i))) for i in everyone])
        positive = value > 0 and (others > 0).all()
        half = margin(jackknife(np.log(others) if positive else others), len(others))
        if positive:
            return Interval(value, value * np.exp(-half), value * np.exp(min(half, 100)))
        return Interval(value, value - half, value + half)

    @cached_property
    def steps(self) -> int:
        return int(self._rows["V_sum"].step.max())

    @cached_property
    def dimension(self) -> int:
        return int(self.mean("layer_size", by="part").sum())

    @property
    def gap(self) -> float:
        return self.mean("loss", "test") - self.mean("loss", "train")

    @property
    def Q(self) -> float:
        return float(self.mean("layer_Q", by="part").sum())

    @cached_property
    def R_range(self) -> float:
        """Half the range of the per-example training losses seen in a run, averaged over runs."""

        def extreme(table: pd.DataFrame, quantity: str, how: str) -> pd.Series:
            return table[table.quantity == quantity].groupby("twin").value.agg(how)

        return float(
            np.mean([extreme(x, "most_loss", "max") - extreme(x, "least_loss", "min") for x in self.tables]) / 2
        )

    def per_step(self, quantity: str) -> np.ndarray:
        """A quantity stored as sums between marks, spread evenly over the steps. By concavity, Eq. 1 only rises."""
        sums = self.mean(quantity, by="step")
        lengths = np.diff(sums.index, prepend=0)
        return np.repeat(sums.to_numpy() / lengths, lengths)

    def _over_steps(self, values: pd.Series) -> np.ndarray:
        """A quantity measured at a few steps, interpolated to the weights W_{t-1} that each step starts from."""
        return np.interp(np.arange(self.steps), values.index, values)

    @cached_property
    def single_run_dispersion(self) -> np.ndarray:
        return self._over_steps(self.mean("single_run_dispersion", by="step"))

    @cached_property
    def population_dispersion(self) -> np.ndarray:
        """Lemma 3's Ṽ_t: the spread of batches about the training gradient, plus its offset from the population's."""
        offsets = pd.concat([pd.Series({0: 0.0}), self.mean("gradient_offset", by="step").clip(lower=0)])
        return self.single_run_dispersion + self._over_steps(offsets)

    @cached_property
    def _sensitivities(self) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """The measured noise levels, log Ψ at each for every measured step, and that step's weight at every step."""
        grid = self.mean("sensitivity", by=["step", "s"]).unstack().clip(lower=1e-12).cummax(axis=1)
        weights = [self._over_steps(pd.Series(row, grid.index)) for row in np.eye(len(grid))]
        return grid.columns.to_numpy(), np.log(grid.to_numpy()), weights

    def sensitivity(self, s: float) -> np.ndarray:
        """Ψ at each step, under the noise gathered by then, interpolated on log scales between measured levels."""
        noise, (levels, logs, weights) = s * np.sqrt(np.arange(self.steps) / self.steps), self._sensitivities
        at, total = np.log(noise.clip(levels[0])), np.zeros(self.steps)
        for values, weight in zip(logs, weights, strict=True):
            near = weight > 0
            total[near] += weight[near] * np.exp(np.interp(at[near], np.log(levels), values))
        return total * np.minimum(noise / levels[0], 1)  # under the first level, Ψ is taken as linear in the noise

    @property
    def _eq2(self) -> dict[str, Any]:
        trajectory = self.lr**2 * self.per_step("V_sum").sum()
        sizes = {"steps": self.steps, "n": self.n, "R": self.R_range}
        return {"trajectory": trajectory, "curvature": self.mean("hessian_trace")} | sizes

    @property
    def eq2(self) -> float:
        """Eq. 2 with `R_range`. It has no value for a dead network, whose curvature is zero."""
        return formulas.optimal_bound(**self._eq2) if self._eq2["curvature"] > 0 else np.nan

    @property
    def eq2_noise(self) -> float:
        return formulas.optimal_noise(**self._eq2) if self._eq2["curvature"] > 0 else np.nan

    @cached_property
    def by_noise(self) -> pd.DataFrame:
        """At each s > 0: both γ, the flatness term, R_s, and the first term of each rigorous bound."""
        train, test = (self.mean("perturbed_loss", part, by="s") for part in ("train", "test"))
        R = np.sqrt(self.mean("perturbed_squared_loss", "test", by="s"))
        table = pd.DataFrame({"gamma_train": train - train[0], "gamma_test": test - test[0], "R": R}).drop(0)
        s, R, size = table.index.to_numpy(), table.R.to_numpy(), {"dimension": self.dimension}
        path = formulas.path_information(self.lr**2 * self.per_step("V_sum"), s=s, **size)
        lemma3 = self.lr**2 * np.array([(self.sensitivity(x) + self.population_dispersion).sum() for x in s])
        return table.assign(
            flatness=(table.gamma_train - table.gamma_test).abs(),
            taylor=s**2 * self.mean("hessian_trace") / 2,
            lemma3=formulas.lemma3_term(lemma3, steps=self.steps, n=self.n, R=R, s=s),
            path_bound=formulas.information_term(path, n=self.n, R=R),
            endpoint_bound=formulas.information_term(formulas.endpoint_information(self.Q, s=s, **size), n=self.n, R=R),
        )

    def chosen_noise(self, bound: str) -> float:
        """The s at which a rigorous bound is least on the first pair, which is the pilot."""
        pilot = self.subset(0).by_noise
        return (pilot[bound] + pilot.flatness).idxmin()

    def bounds(self) -> pd.DataFrame:
        """A row for the gap and each bound, with its interval and its two terms.

        The first pair chooses each rigorous bound's s, and the others are reported. Rows with no s use all pairs.
        """
        reported = self.subset(*range(1, len(self.tables)))
        eq2_terms = {"first_term": 2 * self.eq2 / 3, "flatness_term": self.eq2 / 3, "s": self.eq2_noise}
        rows = {
            "gap": self.interval(lambda pairs: pairs.gap)._asdict(),
            "trivial": self.interval(lambda pairs: pairs.mean("loss", "test"))._asdict(),
            "eq2": self.interval(lambda pairs: pairs.eq2)._asdict() | eq2_terms,
        }
        for name in ("lemma3", "path_bound", "endpoint_bound"):
            s = self.chosen_noise(name)
            total = reported.interval(lambda pairs: pairs.by_noise.loc[s, [name, "flatness"]].sum())  # noqa: B023
            terms = reported.by_noise.loc[s]
            rows[name] = total._asdict() | {"first_term": terms[name], "flatness_term": terms.flatness, "s": s}
        return pd.DataFrame(rows).T.rename_axis("bound")
