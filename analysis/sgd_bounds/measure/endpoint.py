"""The endpoint bound, for any optimizer.

With Q the total variance of the D final weights given the start and the random draws, and noise of scale s on them,

    gap ≤ √(2 R_s² I / n) + |E[γ(W, S) - γ(W, S′)]|,    I = (D/2) log(1 + Q/(Ds²)),

where R_s² is the perturbed network's mean squared loss on fresh data. For the idea, see Wang and Mao, "Two Facets of
SDE Under an Information-Theoretic Lens" (arXiv 2211.10691).
"""

import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np
import pandas as pd
import torch
from torch import nn

from sgd_bounds.bounds.formulas import endpoint_information, error_bound, information_term
from sgd_bounds.bounds.intervals import jackknife
from sgd_bounds.measure.batches import Data
from sgd_bounds.measure.checks import require_count
from sgd_bounds.measure.loss import Loss
from sgd_bounds.measure.perturbation import profile
from sgd_bounds.measure.problem import example_losses, problem
from sgd_bounds.measure.report import Report, entry
from sgd_bounds.measure.sandbox import kept_random_state, seed_host
from sgd_bounds.measure.twins import MOST_CHECKED, Fit, Pool, Twins
from sgd_bounds.progress import progress

LEVELS = 2 ** np.arange(-4, 7.5, 0.5)  # in units of √(Q/n), at which I/n is about 1/2


@attrs.frozen(repr=False, kw_only=True)
class EndpointReport(Report):
    """What `endpoint_bound` found. The four error fields are None unless the network is a classifier.

    `pilot` has the terms of the bound at every noise level tried, on the pair that chose `sigma`. `gap_stderr`,
    `bound_stderr`, `error_bound_stderr` and `Q_stderr` are jackknife errors across pairs, or None with one pair.
    """

    gap: float = entry("Test loss minus training loss")
    bound: float = entry("The endpoint bound on the expected gap: the sum of the next two terms")
    information_term: float = entry("From what the noisy weights can say about the sample")
    flatness_term: float = entry("From how differently the noise acts on training and test data")
    test_loss: float = entry("The trivial bound on the gap")
    error_bound: float | None = entry("Bound on the noisy network's expected true error; it reads no test data")
    perturbed_error: float | None = entry("The noisy network's error on the test data")
    test_error: float | None = entry("The plain network's error on the test data")
    sigma: float = entry("Noise on each weight, for the bound on the gap")
    error_sigma: float | None = entry("Noise on each weight, for the bound on the error")
    Q: float = entry("Total variance of the final weights across training sets")
    dimension: int = entry("Weights, counting every buffer that training changes")
    n: int = entry("Examples that each network trained on: half of the training data")
    pairs: int
    gap_stderr: float | None
    bound_stderr: float | None
    error_bound_stderr: float | None
    Q_stderr: float | None
    pilot: pd.DataFrame = attrs.field(eq=False)

    def _title(self) -> str:
        return f"The endpoint bound, for networks trained on {self.n:,} examples"

    def _notes(self) -> list[str]:
        notes = [
            f"It bounds an average over training sets, estimated from {2 * self.pairs} networks; it does not certify "
            "one network. Two more chose the noise levels.",
            "Standard errors are across pairs of networks, and take this data set as given.",
        ]
        if self.bound >= self.test_loss:
            notes.append("The bound on the gap is vacuous here: it is no lower than the test loss.")
        if self.flatness_term > self.information_term:
            notes.append("Most of the bound is the flatness term, which is measured on the test data as the gap is.")
        return notes


def _measure(
    twins: Twins, loss_fn: Loss, test: Data | None, sigmas: Sequence[float], draws: int, seed: int
) -> pd.DataFrame:
    """A pair's mean losses and errors at each noise level. Without `test`, each twin is tested on the other's half."""
    tables = []
    for twin, model in enumerate(twins.models):
        own, other = twins.halves[[twin, 1 - twin], : MOST_CHECKED if test is None else None]
        parts = {"train": twins.pool.data(own), "test": twins.pool.data(other) if test is None else test}
        columns = []
        for part, data in parts.items():
            with problem(model, loss_fn, data, twins.weights(twin)) as task:
                table = profile(task, sigmas, draws=draws, seed=seed + twin, logs=twins.variances(twin))
            columns.append(table.add_prefix(f"{part}_").reset_index(drop=True))
            if (least := table.least.min()) < -1e-6:
                raise ValueError(f"The endpoint bound needs a loss that is never negative; one was {least:.3g}.")
        tables.append(pd.concat(columns, axis=1))
    return ((tables[0] + tables[1]) / 2).assign(s=sigmas, Q=twins.spread())


def _terms(table: pd.DataFrame, dimension: int, n: int) -> pd.DataFrame:
    """The bounds at each noise level, from mean measurements whose first row is the plain network's."""
    gaps, noisy = table.test_loss - table.train_loss, table.iloc[1:]
    information = endpoint_information(noisy.Q, dimension=dimension, s=noisy.s)
    first = information_term(information, n=n, R=np.sqrt(noisy.test_squared_loss))
    second = (gaps.iloc[1:] - gaps.iloc[0]).abs()
    errors = [
        math.nan if math.isnan(e) else error_bound(e, i, n=n)
        for e, i in zip(noisy.train_error, information, strict=True)
    ]
    columns = {"information_term": first, "flatness_term": second, "bound": first + second, "error_bound": errors}
    return pd.DataFrame({"s": noisy.s, **columns, "perturbed_error": noisy.test_error}).reset_index(drop=True)


def _summary(tables: list[pd.DataFrame], dimension: int, n: int) -> pd.Series:
    mean: pd.DataFrame = sum(tables) / len(tables)
    plain, terms = mean.iloc[0], _terms(mean, dimension, n)
    return pd.Series(
        {
            "gap": plain.test_loss - plain.train_loss,
            **plain[["test_loss", "test_error", "Q"]],
            **terms.loc[0, ["bound", "information_term", "flatness_term"]],
            **terms.loc[1, ["error_bound", "perturbed_error"]],
        }
    )


def endpoint_bound(
    make_model: Callable[[], nn.Module],
    fit: Fit,
    loss_fn: Loss,
    train: Data,
    test: Data,
    *,
    pairs: int = 3,
    draws: int = 8,
    seed: int = 0,
) -> EndpointReport:
    """Bound the expected gap of `fit`, and a classifier's error, by training twin networks on halves of `train`.

    `make_model()` builds a new network that has not seen `train`. `fit(model, dataset)` trains it in place, with any
    optimizer, on that dataset alone; given tensors, the dataset is a `TensorDataset`. Twins share their initial
    weights and the state of the global random generators. `loss_fn` must never be negative.

    `fit` is called 2 × (`pairs` + 1) times. The first pair chooses the noise levels, without `test`, and is not
    reported. Each example then gets `draws` pairs ±Δ of noise. The result holds for n = len(`train`) // 2.
    """
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise TypeError(
            "make_model must be a function that builds the network, not a network. A start that has seen the "
            "training data would make the bound false."
        )
    if test is train:
        raise ValueError("test must be data that is not in train.")
    require_count("pairs", pairs, 1)
    require_count("draws", draws, 1)
    seeds = np.random.default_rng(seed).integers(2**31, size=(pairs + 1, 4)).tolist()
    with kept_random_state(list(range(torch.cuda.device_count()))), progress(None, "Pairs", pairs + 1) as bar:
        seed_host(0)
        pool = Pool(train)
        example_losses(make_model(), loss_fn, test)  # a bad loss or bad data should fail before any training
        twins = Twins(make_model, fit, pool, seeds[0][:3])
        twins.check(loss_fn, test)
        names, dimension = twins.names, sum(weight.numel() for weight in twins.weights(0))
        unit = math.sqrt(twins.spread() / pool.n) or 1e-12
        pilot = _terms(_measure(twins, loss_fn, None, [0, *unit * LEVELS], 2, seeds[0][3]), dimension, pool.n)
        if not np.isfinite(pilot.bound).any():
            raise ValueError("The loss is not finite at any noise level. A weight or buffer may have to stay positive.")
        sigma, error_sigma = (pilot.s[pilot[key].fillna(math.inf).argmin()] for key in ("bound", "error_bound"))
        tables = []
        for *pair_seeds, noise_seed in seeds[1:]:
            bar.update()
            twins = Twins(make_model, fit, pool, pair_seeds, names)
            twins.check(loss_fn, test)
            tables.append(_measure(twins, loss_fn, test, [0, sigma, error_sigma], draws, noise_seed))
    summary = _summary(tables, dimension, pool.n)
    if not math.isfinite(summary.bound):
        raise ValueError(f"The loss is not finite under noise of scale {sigma:.3g}.")
    left_out = pd.DataFrame(_summary(tables[:i] + tables[i + 1 :] or tables, dimension, pool.n) for i in range(pairs))
    stderrs = jackknife(left_out)[["gap", "bound", "error_bound", "Q"]].add_suffix("_stderr")
    levels = {"sigma": sigma, "error_sigma": math.nan if math.isnan(summary.error_bound) else error_sigma}
    numbers = {
        key: None if math.isnan(value) else float(value) for key, value in {**summary, **stderrs, **levels}.items()
    }
    return EndpointReport(**numbers, dimension=dimension, n=pool.n, pairs=pairs, pilot=pilot)  # type: ignore[arg-type]
