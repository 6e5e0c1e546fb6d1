"""Sweeps that are interrupted, shared, spread over workers or short of disk."""

import errno
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import attrs
import pandas as pd
import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

from sgd_bounds.cli import app
from sgd_bounds.experiments.catalogue import design
from sgd_bounds.experiments.clipping import Arms, Clipping
from sgd_bounds.experiments.perturbation import Cell, Perturbation
from sgd_bounds.experiments.twins import TWINS, Pair
from sgd_bounds.files import cache_folder
from sgd_bounds.progress import BUILDING
from sgd_bounds.results import record
from sgd_bounds.results.checkpoint import Checkpoint
from sgd_bounds.results.store import survey
from sgd_bounds.results.sweep import SweepError, gather

CPU = torch.device("cpu")
SETTINGS = ["datasets=mnist", "mnist_widths=16", "label_noises=0,0.4", "epochs=12", "dropout=0.2"]
PLAN = design("deep_networks", "quick", SETTINGS)
COMMAND = ["run", "deep_networks", "--profile", "quick", *(f"--set={setting}" for setting in SETTINGS)]
SMALL = Pair(synthetic=True, n=40, batch_size=10, epochs=2, width=4, probe_size=20, bounds=False)


@contextmanager
def process(*arguments, **environment):
    started = subprocess.Popen([sys.executable, "-m", *map(str, arguments)], env=os.environ | environment)
    try:
        yield started
    finally:
        started.kill()
        started.wait()


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def files(pattern, root=None):
    return sorted((root or cache_folder()).rglob(pattern))


@pytest.fixture(scope="module")
def serial():
    return {run: TWINS.run(run, CPU) for run in PLAN.runs()}


def assert_cached(serial):
    for run, status in survey(TWINS, PLAN.runs()).items():
        pd.testing.assert_frame_equal(status.record.frame, serial[run], check_exact=True, check_dtype=False)


def test_a_killed_sweep_resumes_to_the_same_tables(serial):
    with process("sgd_bounds", *COMMAND, "--checkpoint-every=0"):
        wait_for(lambda: len(files("*.parquet")) >= 2 and files("*-cpu.safetensors"))
    finished = {path: path.read_bytes() for path in files("*.parquet")}
    assert len(finished) < len(serial)
    gather(TWINS, PLAN.runs())
    assert_cached(serial)
    assert all(path.read_bytes() == content for path, content in finished.items())


def test_two_sweeps_share_a_cache_and_jobs_change_no_number(serial):
    with process("sgd_bounds", *COMMAND, "--jobs=2") as one, process("sgd_bounds", *COMMAND) as other:
        assert (one.wait(300), other.wait(300)) == (0, 0)
    assert_cached(serial)
    assert len(files("*.parquet")) == len(serial)


def test_a_dask_cluster_survives_the_loss_of_a_worker(serial, tmp_path):
    from distributed import Client

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    address, local = (
        f"tcp://127.0.0.1:{port}",
        ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"],
    )
    with ExitStack() as stack:
        stack.enter_context(process("dask", "scheduler", *local, f"--port={port}"))
        caches = [tmp_path / "first", tmp_path / "second"]  # as on machines that share no disk
        worker = ["dask", "worker", address, *local, "--nthreads=1", "--no-nanny"]
        workers = [stack.enter_context(process(*worker, SGD_BOUNDS_CACHE=str(cache))) for cache in caches]
        stack.enter_context(Client(address, timeout=120)).wait_for_workers(2, timeout=120)
        sweep = stack.enter_context(process("sgd_bounds", *COMMAND, "--scheduler", address, "--checkpoint-every=0"))
        wait_for(lambda: files("*-cpu.safetensors", caches[0]))
        workers[0].kill()
        assert sweep.wait(300) == 0
    assert files("*.lock", caches[0]) or files("*-cpu.safetensors", caches[0])
    assert_cached(serial)


@pytest.mark.parametrize(
    ("experiment", "run"),
    [
        (TWINS, Pair(dropout=0.3).miniature()),
        (Clipping.experiment, Arms(epochs=2, label_noise=0.4).miniature()),
        (
            Perturbation.experiment,
            Cell(dataset="svhn", model="vgg16", method="gmp", k=1, momentum=0.9, crop=2).miniature(),
        ),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_a_checkpoint_is_used_and_changes_no_number(experiment, run, tmp_path):
    saves = []

    class Interrupted(Checkpoint):
        def save(self, weights, notes):
            super().save(weights, notes)
            saves.append(notes["epoch"])
            if notes["epoch"] == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        experiment.run(run, CPU, Interrupted(tmp_path / "checkpoint", every=0))
    resumed = experiment.run(run, CPU, Interrupted(tmp_path / "checkpoint", every=0))
    assert saves == list(range(1, run.epochs + 1))
    pd.testing.assert_frame_equal(resumed, experiment.run(run, CPU), check_exact=True)


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def test_a_damaged_checkpoint_is_not_trusted(tmp_path, caplog):
    Checkpoint(tmp_path / "file", every=0).save({"w": torch.ones(9)}, {"epoch": 1})
    assert Checkpoint(tmp_path / "file").resume() == {"epoch": 1}
    flip(tmp_path / "file", -3)
    assert Checkpoint(tmp_path / "file").resume() is None and "damaged" in caplog.text


@pytest.mark.parametrize("damage", ["truncated", "in the table", "in the settings"])
def test_a_damaged_run_is_named_and_only_it_is_retrained(damage, caplog):
    runs = [SMALL, attrs.evolve(SMALL, seed=1)]
    hurt, spared = gather(TWINS, runs).values()
    content = hurt.path.read_bytes()
    if damage == "truncated":
        hurt.path.write_bytes(content[:200])
    else:
        flip(hurt.path, 60 if damage == "in the table" else content.index(b'"lr": 0.1') + 8)
    again = list(gather(TWINS, runs).values())
    assert f"{hurt.path} is damaged" in caplog.text
    assert again[0].record.frame.equals(hurt.record.frame) and again[1].record.about == spared.record.about


def test_a_full_disk_loses_no_finished_run(monkeypatch):
    before = gather(TWINS, [SMALL])[SMALL].path
    content = before.read_bytes()

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="Could not write .*No space left"):
        gather(TWINS, [SMALL], fresh=True)
    assert before.read_bytes() == content and not files("*.part")


def test_a_run_records_where_it_came_from_and_keeps_its_weights():
    status = gather(TWINS, [SMALL])[SMALL]
    about = record.read(status.path).about
    assert (about["format"], about["settings"], about["outcome"]) == (1, attrs.asdict(SMALL), "finished")
    assert about["data"].startswith("synthetic mnist") and about["hardware"] and about["seconds"] > 0
    weights = safetensors.torch.load_file(status.path.with_suffix(".safetensors"))
    stored = pd.read_parquet(status.path).query("quantity == 'layer_Q' and part == '1.weight'").value.item()
    assert (weights["0.1.weight"] - weights["1.1.weight"]).square().sum() / 2 == pytest.approx(stored, rel=1e-5)


def test_a_newer_format_is_refused(tmp_path):
    found = gather(TWINS, [SMALL])[SMALL].record
    record.Record(found.table, found.about | {"format": 99}).write(tmp_path / "newer")
    with pytest.raises(record.Unreadable, match="upgrade"):
        record.read(tmp_path / "newer")


def test_divergence_is_a_recorded_outcome():
    run = attrs.evolve(SMALL, lr=1e6)
    gather(TWINS, [run])
    assert survey(TWINS, [run])[run].record.about["outcome"] == "diverged"


def test_only_fresh_or_a_change_trains_again():
    first = gather(TWINS, [SMALL])[SMALL].record.about
    both = gather(TWINS, [SMALL, other := attrs.evolve(SMALL, lr=0.05)])
    assert both[SMALL].record.about == first and not both[other].record.frame.equals(both[SMALL].record.frame)
    assert gather(TWINS, [SMALL], fresh=True)[SMALL].record.about["finished"] > first["finished"]


def test_a_book_build_names_the_command_instead_of_training(monkeypatch):
    monkeypatch.setenv(BUILDING, "1")
    plan = design("deep_networks", "laptop", ["epochs=7", "label_noises=[0, 0.3]"])
    with pytest.raises(
        SweepError, match="run deep_networks --profile laptop --set epochs=7 --set label_noises=0.0,0.3"
    ):
        gather(TWINS, plan.runs(), command=plan.command())


def test_a_dry_run_lists_and_estimates_but_trains_nothing():
    output = CliRunner().invoke(app, [*COMMAND, "--dry-run"]).output
    assert output.count("missing") == 6 and "6 of 6 runs to train: about" in output and not files("*.parquet")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["deep_network"], "The experiments are: deep_networks"),
        (["deep_networks", "--set", "epoch=3"], "Did you mean epochs?"),
        (["deep_networks", "--set", "lr=nan"], "lr must be a number above 0"),
        (["clipping", "--set", "datasets=MNIST", "--set", "cifar10_width=4"], "cifar10_width would have no effect"),
        (["deep_networks", "--set", "lr"], "name=value"),
        (["deep_networks", "--set", "batch_size=1e5"], "batch_size must be from 1 to n"),
        (["deep_networks", "--set", "cifar10_width=9000"], "the limit is 200,000,000"),
        (["deep_networks", "--profile", "quick", "--set", "n=301"], "n must be at most 300"),
        (["deep_networks", "--profile", "huge"], "one of quick, laptop, paper"),
        (["deep_networks", "--device", "cuda:99"], "CUDA GPU"),
    ],
)
def test_a_bad_command_names_its_cause(arguments, message):
    result = CliRunner().invoke(app, ["run", *arguments])
    assert result.exit_code == 2 and message in result.output and not Path(cache_folder(), "runs").exists()
