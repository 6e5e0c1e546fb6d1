"""Theorems 2 and 3 on ensembles of SGD runs: the settings, the measurements, and the bounds that follow from them."""

from functools import cached_property
from typing import Any

import attrs
import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from sgd_bounds.bounds import formulas
from sgd_bounds.bounds.intervals import jackknife, margin
from sgd_bounds.devices import resolve
from sgd_bounds.settings import SettingError, choice, count, optional, real, setting
from sgd_bounds.training.ensemble import Ensemble, Examples, Plan, Random, simulate

SCALES = tuple(np.geomspace(1e-3, 1e2, 31).tolist())  # the values of s among which pilot runs choose
PILOT = 1  # their random stream
PAIR_LIMIT = 2**28  # bytes

Arrays = dict[str, Any]


def sphere(random: Random, count: int, input_dim: int) -> Examples:
    """X uniform on the unit sphere, and Y = sum(X)."""
    x = random.normal(count, input_dim)
    x.add_(x == 0)  # single precision draws an exact 0 now and then, which in one dimension has no direction
    x.div_(torch.linalg.vector_norm(x, dim=1, keepdim=True))
    return x, x.sum(1)


@attrs.frozen(slots=False)
class Digits:
    """MNIST's training images of 4 (label -1) and 9 (label +1) at unit length. Drawn with replacement, they are μ."""

    device: torch.device

    @cached_property
    def pool(self) -> Examples:
        from sgd_bounds.training.data import load

        pixels, labels = load("mnist", "train")
        keep = (labels == 4) | (labels == 9)
        x = torch.nn.functional.normalize(pixels[keep].flatten(1).float())
        return x.to(self.device), (2 * (labels[keep] == 9).float() - 1).to(self.device)

    def __call__(self, random: Random, count: int, input_dim: int) -> Examples:
        x, y = self.pool
        rows = random.integers(len(y), count)
        return x.index_select(0, rows), y.index_select(0, rows)


def _within_limit(e: Ensemble) -> Ensemble:
    if e.pair_bytes > PAIR_LIMIT:
        raise SettingError(
            f"A pair of runs must fit in {PAIR_LIMIT >> 20} MiB, and this one needs {e.pair_bytes >> 20:,}. "
            f"Lower n, input_dim{', width' if e.width else ''} or batch_size."
        )
    return e


def _settings(n: int, batch_size: int, lr: float, runs: dict[str, int]) -> dict[str, Any]:
    usual = " and ".join(f"{value} for {dataset}" for dataset, value in runs.items())
    return {
        "dataset": setting("sphere", choice("sphere", "mnist"), "sphere (synthetic) or mnist (digits 4 and 9)."),
        "n": setting(n, count(1, 100_000), "Training examples in each run."),
        "input_dim": setting(None, optional(count(1, 10_000)), "None is 10 for sphere. mnist has 784."),
        "batch_size": setting(batch_size, count(1, 100_000), "Examples in each step, at most n."),
        "lr": setting(lr, real(0, 1000, above=True), "Learning rate."),
        "steps": setting(200, count(1, 100_000), "Steps of SGD."),
        "runs": setting(None, optional(count(2, 10**7)), f"An even number. None is {usual}."),
        "noise": setting(0.5, real(0, 100), "Standard deviation of the Gaussian noise on the labels."),
    }


RUNS = {"linear": {"sphere": 4000, "mnist": 1000}, "relu": {"sphere": 2000, "mnist": 100}}


class Settings:
    """What the settings of the two networks share."""

    def __attrs_post_init__(self) -> None:
        _within_limit(self.ensemble())

    def ensemble(self: Any, *, seed: int = 0, device: torch.device | str = "cpu") -> Ensemble:
        width, digits, device = getattr(self, "width", None), self.dataset == "mnist", resolve(str(device))
        if digits and self.input_dim not in (None, 784):
            raise SettingError(f"input_dim must be 784 or None when dataset is mnist; got {self.input_dim}.")
        return Ensemble(
            law=Digits(device) if digits else sphere,
            input_dim=self.input_dim or (784 if digits else 10),
            runs=self.runs or RUNS["relu" if width else "linear"][self.dataset],
            **{name: getattr(self, name) for name in ("n", "batch_size", "lr", "steps", "noise")},
            width=width,
            seed=seed,
            device=device,
        )


@attrs.frozen(kw_only=True, slots=False, these=_settings(100, 10, 0.5, RUNS["linear"]))
class LinearSettings(Settings):
    """The problem of Theorem 2."""


_WIDTH = {"width": setting(64, count(1, 16_384), "Hidden units.")}


@attrs.frozen(kw_only=True, slots=False, these=_settings(500, 50, 1.0, RUNS["relu"]) | _WIDTH)
class ReLUSettings(Settings):
    """The problem of Theorem 3."""


def replicates(table: pd.DataFrame) -> tuple[Arrays, Arrays]:
    """Each quantity's means, and the steps or scales of their columns.

    Row 0 is the mean over all pairs. Each further row leaves one block of pairs out, for `interval`.
    """
    groups = dict(iter(table.groupby("quantity")))
    sizes = groups.pop("pairs")["value"].to_numpy()
    weights = np.vstack([sizes, sizes - np.diag(sizes)]) if len(sizes) > 1 else sizes[None]
    means, at = {}, {}
    for name, group in groups.items():
        values = group["value"].to_numpy().reshape(len(sizes), -1)
        means[name] = weights @ values / weights.sum(1, keepdims=True)
        at[name] = group["at"].to_numpy()[: values.shape[1]]
    return means, at


def interval(values: np.ndarray) -> dict[str, Any]:
    """A value, its jackknife standard error and its 95% interval, from replicates. One pair gives no interval."""
    stderr = jackknife(values[1:] if len(values) > 1 else values)
    half = margin(stderr, len(values) - 1)
    return {"value": values[0], "stderr": stderr, "low": values[0] - half, "high": values[0] + half}


def count_diverged(table: pd.DataFrame) -> int:
    """Runs in which a training loss passed 1000·(1 + noise²) or stopped being a number."""
    means, _ = replicates(table[table["quantity"].isin(["pairs", "diverged"])])
    return round(2 * table.loc[table["quantity"] == "pairs", "value"].sum() * means["diverged"][0, -1])


def step_terms(m: Arrays) -> Arrays:
    """The chain V_t ≤ E‖g‖² ≤ 2 E[active fraction × ℓ], at every step."""
    dispersion = np.maximum(m["squared_gradient"] - m["squared_drift"], 0)
    return {"dispersion": dispersion, "squared_gradient": m["squared_gradient"], "ceiling": 2 * m["active_loss"]}


def stop_terms(e: Ensemble, m: Arrays, at: Arrays) -> Arrays:
    """The gap and the theorem's value, at every step where the runs were evaluated."""
    stops: Any = at["train_loss"].astype(int)
    R_0 = np.sqrt(m["squared_test_loss"])
    weighted = e.lr**2 * np.pad(m["active_loss"].cumsum(1), ((0, 0), (1, 0)))[:, stops]
    theorem = formulas.shallow_bound(weighted, steps=stops, n=e.n, R=m["R_range"], active=m["active"])
    terms = {name: m[name] for name in ("train_loss", "test_loss", "R_range", "Q", "active")}
    terms |= {"gap": m["test_loss"] - m["train_loss"], "R_0": R_0, "theorem_bound": theorem}
    if e.width is None:  # Theorem 2 is true with R = 1.185·R_0
        terms["repaired_bound"] = formulas.shallow_bound(weighted, steps=stops, n=e.n, R=1.185 * R_0)
    return terms


def scale_terms(e: Ensemble, m: Arrays, at: Arrays) -> Arrays:
    """The two terms of each rigorous bound, at every s that was measured."""
    s, R, variances = at["R_s_squared"], np.sqrt(m["R_s_squared"]), e.lr**2 * step_terms(m)["dispersion"]
    path = formulas.path_information(variances[:, None], dimension=e.dimension, s=s)
    endpoint = formulas.endpoint_information(m["Q"][:, -1:], dimension=e.dimension, s=s)
    first = {
        "path_bound": formulas.information_term(path, n=e.n, R=R),
        "endpoint_bound": formulas.information_term(endpoint, n=e.n, R=R),
    }
    if "lemma3_sum" in m:
        trajectory = e.lr**2 * np.maximum(m["lemma3_sum"], 0)
        first["lemma3"] = formulas.lemma3_term(trajectory, steps=e.steps, n=e.n, R=R, s=s)
    flatness = np.abs(m["gamma_train"] - m["gamma_test"])
    return (
        {name: m[name] for name in ("gamma_train", "gamma_test")}
        | {"taylor": s**2 / 2 * m["active"][:, -1:], "flatness_term": flatness}
        | {f"{name}_first_term": term for name, term in first.items()}
        | {name: term + flatness for name, term in first.items()}
    )


def _eq2(formula: Any, e: Ensemble, m: Arrays) -> np.ndarray:
    """Eq. 2, or its s, with `R_range`. It has no value when every unit is dead."""
    rows = zip(e.lr**2 * step_terms(m)["dispersion"].sum(1), m["active"][:, -1], m["R_range"][:, -1], strict=True)
    return np.array([formula(v, trace, steps=e.steps, n=e.n, R=R) if trace > 0 else np.nan for v, trace, R in rows])


@attrs.frozen(slots=False)
class Verification:
    """The measurements of an ensemble, and of the separate pilot runs that choose each bound's s."""

    ensemble: Ensemble
    table: pd.DataFrame
    pilot: pd.DataFrame

    @cached_property
    def diverged(self) -> int:
        """How many runs diverged or, if none did, how many pilot runs."""
        return count_diverged(self.table) or count_diverged(self.pilot)

    @cached_property
    def scales(self) -> dict[str, float]:
        return _choose_scales(self.ensemble, self.pilot)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row for each quantity and bound, with its value, stderr, low and high."""
        if self.diverged:
            raise ValueError(f"{self.diverged} runs diverged, so there is no bound. Lower the learning rate.")
        m, at = replicates(self.table)
        rows = {name: values[:, -1] for name, values in stop_terms(self.ensemble, m, at).items()}
        rows["eq2"] = _eq2(formulas.optimal_bound, self.ensemble, m)
        terms = scale_terms(self.ensemble, m, at)
        for name, s in self.scales.items():
            here = {term: values[:, np.abs(at["R_s_squared"] - s).argmin()] for term, values in terms.items()}
            if name == "eq2":
                rows |= {f"eq2_{term}": here[term] for term in ("taylor", "gamma_train", "gamma_test")}
            else:
                rows |= {name: here[name], f"{name}_first_term": here[f"{name}_first_term"]}
                rows[f"{name}_flatness_term"] = here["flatness_term"]
        return pd.DataFrame({name: interval(values) for name, values in rows.items()}).T

    @property
    def smaller(self) -> Ensemble:
        """The same problem on a tenth of the runs, for experiments that repeat it many times."""
        return _fewer_runs(self.ensemble, 10, 1000)

    def by_step(self) -> pd.DataFrame:
        m, at = replicates(self.table)
        return tidy(step_terms(m), "step", at["batch_loss"].astype(int))

    def by_scale(self) -> pd.DataFrame:
        """The terms of the bounds at every s tried, on the pilot runs."""
        m, at = replicates(self.pilot)
        return tidy(scale_terms(self.ensemble, m, at), "s", at["R_s_squared"])


def tidy(terms: Arrays, axis: str, at: ArrayLike) -> pd.DataFrame:
    """Replicates as rows of quantity, position on the axis, value and interval."""
    frames = [pd.DataFrame({"quantity": name, axis: at} | interval(values)) for name, values in terms.items()]
    return pd.concat(frames, ignore_index=True)


def _choose_scales(e: Ensemble, pilot: pd.DataFrame) -> dict[str, float]:
    if count_diverged(pilot):
        return {}
    means, at = replicates(pilot)
    m = {name: values[:1] for name, values in means.items()}
    terms = scale_terms(e, m, at)
    bounds = [name for name in ("lemma3", "path_bound", "endpoint_bound") if name in terms]
    scales = {name: float(at["R_s_squared"][terms[name].argmin()]) for name in bounds}
    s = float(_eq2(formulas.optimal_noise, e, m)[0])
    return scales | ({"eq2": s} if s > 1e-6 else {})


def _fewer_runs(e: Ensemble, divisor: int, most: int) -> Ensemble:
    """An even share of the runs: at most `most`, and at least 8 if there are that many."""
    return attrs.evolve(e, runs=min(e.runs, most, max(8, e.runs // divisor // 2 * 2)))


def verify(ensemble: Ensemble, *, lemma3: bool = True) -> Verification:
    """Measure the gap and every bound. A minimum over s on the reported runs would be biased low, hence the pilot."""
    fewer = _fewer_runs(ensemble, 12, 256)
    pilot = simulate(fewer, Plan(scales=SCALES, lemma3=SCALES if lemma3 else ()), stream=PILOT)
    scales = sorted(set(_choose_scales(ensemble, pilot).values()))
    return Verification(ensemble, simulate(ensemble, Plan(scales=scales, lemma3=scales if lemma3 else ())), pilot)


def sweep(centre: Verification) -> pd.DataFrame:
    """The gap and bounds as one setting at a time moves away from the centre's, on a tenth of its runs.

    Points that are not valid settings are left out. One where a run diverged has only the quantity `diverged`.
    The table is empty if the centre diverged, since fewer runs might miss that and give a bound.
    """
    columns = ["setting", "at", "runs", "quantity", "value", "stderr", "low", "high"]
    if centre.diverged:
        return pd.DataFrame(columns=columns)
    e = centre.smaller

    def around(size: int, *factors: float) -> list[int]:
        return sorted({max(1, round(size * factor)) for factor in factors})

    grids: dict[str, list[Any]] = {
        "n": around(e.n, 1 / 4, 1 / 2, 1, 2, 4),
        "steps": around(e.steps, 1 / 20, 1 / 4, 1, 4),
        "lr": [e.lr * factor for factor in (1 / 16, 1 / 4, 1, 2)],
        "noise": sorted({0.0, 0.5, 1.0, 2.0, e.noise}),
        "width": around(e.width, 1 / 16, 1 / 4, 1, 4) if e.width else [],
    }
    summaries: dict[Ensemble, pd.DataFrame] = {}
    frames = []
    for name, at in [(name, at) for name, grid in grids.items() for at in grid]:
        try:
            point = _within_limit(attrs.evolve(e, **{name: at}))
        except SettingError:
            continue
        if point not in summaries:
            run = verify(point, lemma3=False)
            summaries[point] = pd.DataFrame({"value": {"diverged": run.diverged}}) if run.diverged else run.summary
        frames.append(summaries[point].reset_index(names="quantity").assign(setting=name, at=at, runs=e.runs))
    return pd.concat(frames, ignore_index=True).reindex(columns=columns)
