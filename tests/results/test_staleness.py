"""The three rules on stale results, tried on a copy of the project that a reader edits."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
import torch

from sgd_bounds.experiments.catalogue import DESIGNS
from sgd_bounds.experiments.twins import TWINS, Pair
from sgd_bounds.results import experiment, store
from sgd_bounds.results.store import survey
from sgd_bounds.results.sweep import gather
from sgd_bounds.training import data

ROOT = Path(__file__).parents[2]
SETTINGS = ["--profile=quick", "--set=datasets=cifar10", "--set=cifar10_widths=4", "--set=label_noises=0.4"]


def command(project, *arguments):
    environment = os.environ | {"PYTHONPATH": str(project / "analysis"), "SGD_BOUNDS_CACHE": str(project / "cache")}
    line = [sys.executable, "-m", *arguments]
    return subprocess.run(line, cwd=project, env=environment, check=True, capture_output=True, text=True).stdout


def edit(project, file, old, new):
    path = project / "analysis/sgd_bounds" / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A copy of the library with six runs stored, and nothing in its cache."""
    project = tmp_path_factory.mktemp("project")
    shutil.copytree(ROOT / "analysis", project / "analysis")
    command(project, "sgd_bounds", "run", "deep_networks", *SETTINGS, "--store")
    shutil.rmtree(project / "cache")
    return project


@pytest.fixture
def project(original, tmp_path):
    return shutil.copytree(original, tmp_path / "project")


@pytest.mark.parametrize(
    "change",
    [
        ("training/loop.py", "steps, alpha=-lr)", "steps, alpha=-1.02 * lr)"),
        (
            "training/models.py",
            "nn.Conv2d(6 * f, 4 * f, 3, padding=1), nn.ReLU()",
            "nn.Conv2d(6 * f, 4 * f, 3, padding=1), nn.Tanh()",
        ),
        ("training/data.py", "np.atleast_3d(", "255 - np.atleast_3d("),
        ("experiments/rows.py", "batch_size=run.batch_size", "batch_size=1"),
    ],
    ids=lambda change: change[0],
)
def test_a_change_of_behaviour_makes_runs_stale(project, change):
    edit(project, *change)
    assert "6 stale" in command(project, "sgd_bounds", "status", "deep_networks", *SETTINGS)


def test_a_refactoring_a_speed_up_and_a_neutral_setting_keep_runs(project):
    edit(project, "training/loop.py", "losses.mean().backward()", "(losses / len(labels)).sum().backward()")
    edit(project, "training/models.py", "nn.MaxPool2d(3, 2), nn.ReLU()", "nn.ReLU(), nn.MaxPool2d(3, 2)")
    edit(
        project,
        "training/recipe.py",
        "    seed: int =",
        '    gain: float = setting(1.0, real(0, 9), "")\n    seed: int =',
    )
    edit(project, "training/recipe.py", "return self.lr /", "return self.gain * self.lr /")
    assert "6 stored" in command(project, "sgd_bounds", "status", "deep_networks", *SETTINGS)


def test_a_reader_who_edits_the_training_code_gets_new_numbers(project):
    def figure_1():
        values = "{profile: quick, datasets: cifar10, cifar10_widths: 4, label_noises: 0.4, output_dir: out}"
        command(project, "papermill", str(ROOT / "notebooks/07_deep_networks.ipynb"), "out.ipynb", "-y", values)
        return (project / "out/figure_1.csv").read_text()

    stored = figure_1()
    assert not (project / "cache").exists()
    edit(project, "training/loop.py", "steps, alpha=-lr)", "steps, alpha=-lr / 2)")
    assert figure_1() != stored and len(list(project.glob("cache/runs/twins/*.parquet"))) == 6


def test_line_endings_do_not_change_the_source_hash(tmp_path, monkeypatch):
    before = experiment.source_hash()
    monkeypatch.setattr(experiment, "LIBRARY", shutil.copytree(experiment.LIBRARY, tmp_path / "library"))
    for file in experiment.LIBRARY.rglob("*.py"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert experiment.source_hash() == before


def test_other_data_never_gives_a_cached_number_but_reads_whole_stored_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "STORED", tmp_path / "results")
    made_up = {split: data.load("mnist", split, synthetic=True) for split in data.SPLITS}
    here = dict(made_up)
    monkeypatch.setattr(data, "load", lambda name, split, synthetic=False: (made_up if synthetic else here)[split])
    monkeypatch.setattr(data, "is_here", lambda name: bool(here))
    run = Pair(n=40, batch_size=10, width=4, probe_size=20, bounds=False)
    extra = attrs.evolve(run, replicate=1)
    first = gather(TWINS, [run])

    here["train"] = data.Images(255 - made_up["train"].pixels, made_up["train"].labels)
    assert survey(TWINS, [run])[run][:1] == ("stale",)
    store.store(TWINS, first)
    assert (status := survey(TWINS, [run])[run]).state == "stored" and "not on the mnist" in status.why
    mixed = gather(TWINS, [run, extra])
    assert mixed[run].record.about["data"] == mixed[extra].record.about["data"] != first[run].record.about["data"]
    here.clear()
    assert survey(TWINS, [run])[run].record.about == first[run].record.about


@pytest.mark.parametrize("name", DESIGNS)
def test_the_books_own_tables_are_current_without_data(name):
    plan = DESIGNS[name]()
    assert {status.state for status in survey(plan.experiment, plan.runs()).values()} == {"stored"}


@pytest.mark.parametrize("name", DESIGNS)
def test_a_miniature_survives_other_rounding(name):
    plan = DESIGNS[name]()
    run = plan.runs()[-1]
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        other = experiment._miniature(plan.experiment, run.miniature(), "other kernels")
    assert experiment.difference(plan.experiment.miniature(run), other) is None
