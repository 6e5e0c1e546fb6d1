"""How a chapter gets its runs, and says where they came from."""

from collections import Counter
from functools import cached_property
from html import escape
from typing import Any

import attrs
import pandas as pd

from sgd_bounds.bounds.pairs import Pairs
from sgd_bounds.experiments.design import Design
from sgd_bounds.publish.chapter import Chapter
from sgd_bounds.results.listing import duration
from sgd_bounds.results.record import Record
from sgd_bounds.results.sweep import SweepError, gather

NAMES = {"mnist": "MNIST", "cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "svhn": "SVHN"}
NETWORKS = {"mlp": "MLP", "alexnet": "AlexNet", "vgg16": "VGG16"}
PUBLISHED_SCALE = (
    "The published runs use the whole data sets, AlexNet of width 64 with dropout, momentum, and up to 500 and 200 "
    "epochs."
)


def records(chapter: Chapter, design: Design) -> dict[Any, Record]:
    """The design's runs, trained if need be with the chapter's `fresh`, `device` and `jobs`."""
    p = chapter.parameters
    options = {"command": design.command(), "fresh": p.fresh, "device": p.device, "jobs": p.jobs}
    statuses = gather(design.experiment, design.runs(), **options)
    found = {run: status.record for run, status in statuses.items() if status.record}
    origins = Counter(f"{x.state} runs on {found[run].about['data']}, {x.why}" for run, x in statuses.items())
    seconds = sum(record.about["cpu_seconds"] for record in found.values())
    lines = "; ".join(f"{count} {escape(origin)}" for origin, count in origins.items())
    chapter.say(f"<small>This page reads {lines}. They took {duration(seconds)} of processor time.</small>")
    if any(run.synthetic for run in found):
        chapter.say("**These runs use made-up images. They test the code, and support no claim.**")
    diverged = sum(record.about["outcome"] == "diverged" for record in found.values())
    chapter.report(diverged=diverged)
    if diverged:
        chapter.say(f"**{diverged} of the {len(found)} runs diverged.** Nothing is reported for their settings.")
    return found


@attrs.frozen(eq=False)
class Point:
    """The independent repetitions of one setting. `run` is the first of them."""

    labels: dict[str, Any]
    run: Any
    records: list[Record]

    @property
    def tables(self) -> list[pd.DataFrame]:
        return [record.frame for record in self.records]

    @cached_property
    def pairs(self) -> Pairs:
        return Pairs(self.tables, n=self.run.n, lr=self.run.lr)


def points(design: Design, found: dict[Any, Record]) -> list[Point]:
    """The design's points, less those at which a run diverged."""
    every = [Point(labels, runs[0], [found[x] for x in runs]) for labels, runs in design.points()]
    kept = [point for point in every if all(record.about["outcome"] == "finished" for record in point.records)]
    if not kept:
        raise SweepError("At every point a run diverged, so there is nothing to show. Lower lr.")
    return kept


def scale(points: list[Point], unit: str = "pairs") -> str:
    """For a caption: the sizes actually run."""
    firsts = {point.run.dataset: point for point in reversed(points)}
    return " ".join(
        f"{title(x.run)}: {x.run.n:,} training images, {x.run.epochs} epochs, learning rate {x.run.lr:g}, "
        f"batch {x.run.batch_size}, {len(x.records)} {unit}."
        for x in reversed(firsts.values())
    )


def title(run: Any) -> str:
    return f"{NETWORKS.get(run.model, run.model)} on {'made-up ' * run.synthetic}{NAMES[run.dataset]}"
