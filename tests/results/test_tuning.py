"""The strengths of Table 1's methods are chosen fairly, and without test data."""

from collections import Counter

import attrs
import torch

from sgd_bounds.experiments.perturbation import Cell, Perturbation
from sgd_bounds.experiments.tuning import CANDIDATES, Tuning
from sgd_bounds.training.recipe import Recipe


def test_every_method_has_the_same_budget_and_starts_from_its_published_strength():
    design, published = Tuning(), Perturbation(profile="paper").recipes()["svhn"]
    budgets = Counter((labels["dataset"], labels["method"]) for labels, runs in design.points() for _ in set(runs))
    assert len(budgets) == 3 * 7 and set(budgets.values()) == {3} and len(design.runs()) == 63
    for strength, candidates in CANDIDATES.values():
        assert candidates[0] == published.get(strength, getattr(Cell(), strength))
    assert not {run.replicate for run in design.runs()} & {run.replicate for run in Perturbation().runs()}


def test_a_candidate_is_scored_on_training_images_that_it_never_saw(monkeypatch):
    drawn, samples = {}, Recipe.samples

    def watched(run, split, *args, **kwargs):
        drawn[split] = samples(run, split, *args, **kwargs)
        return drawn[split]

    monkeypatch.setattr(Recipe, "samples", watched)
    run = attrs.evolve(Tuning(profile="quick").runs()[0], epochs=1)
    table = Tuning.experiment.run(run, torch.device("cpu"))
    assert list(drawn) == ["train"] and set(table[table.quantity == "accuracy"].part) == {"train", "held_out"}
    assert len(torch.cat([sample.inputs for sample in drawn["train"]]).unique(dim=0)) == 2 * run.n
