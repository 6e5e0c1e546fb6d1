"""The chapters under plain papermill, with a reader's parameters. Chapters 5, 6 and 11 have files of their own."""

import json
import os
import signal
import subprocess
import sys
import time

import attrs
import pytest
import yaml

from sgd_bounds.experiments.catalogue import DESIGNS
from sgd_bounds.publish import notebooks

CHAPTERS = {int(path.stem[:2]): path for path in notebooks.chapters()}
QUICK = {"profile": "quick", "datasets": "mnist"}


def command(chapter, folder, *options):
    line = ["-m", "papermill", CHAPTERS[chapter], folder / "out.ipynb", "-p", "output_dir", folder / "mes résultats"]
    return [sys.executable, *line, *options]


def results(chapter, folder, text):
    (folder / "paramètres.yaml").write_bytes(text.encode())
    done = subprocess.run(command(chapter, folder, "-f", "paramètres.yaml"), cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / "mes résultats/results.json").read_text())


@pytest.mark.parametrize(
    ("chapter", "values", "change", "key"),
    [
        (1, {"n": 7}, {"bias": 0.9}, "lemma1_bound"),
        (2, {"largest_n": 20}, {"sigma": 0.3}, "langevin_pensia"),
        (3, {"runs": 100, "dimension": 1}, {"steps": 3}, "lemma3_bound"),
        (4, {"n": 5}, {"lr": 1}, "eq2"),
        (7, QUICK, {"lr": 0.01}, "eq2_over_gap_least"),
        (8, QUICK, {"label_noises": [0.2, 0.4]}, "noisy_settings"),
        (9, QUICK, {"alpha": 0.9, "lr": 0.01}, "lead_over_plain_most"),
        (10, QUICK | {"datasets": "svhn", "methods": "gmp3"}, {"sigma": 1}, "trace_ratio_gmp3"),
        (12, {"epochs": 2, "pairs": 2}, {"width": 8}, "estimate"),
        (13, {"steps": 10}, {"decay": 2}, "schedule_gain"),
    ],
    ids=lambda x: x if isinstance(x, int) else "",
)
def test_a_parameter_changes_a_chapters_results(tmp_path, chapter, values, change, key):
    before, after = (results(chapter, tmp_path, yaml.dump(x)) for x in (values, values | change))
    assert before[key] != after[key]


def test_a_file_as_windows_saves_it_gives_the_clean_files_results(tmp_path):
    clean = "profile: quick\ndatasets: [mnist]\nlr: 0.001\nepochs: 4\nfresh: true\ndevice: cpu\n"
    typed = "\ufeffprofile: Quick\r\ndatasets: MNIST\r\nlr: 1e-3\r\nepochs: '4'\r\nfresh: TRUE\r\ndevice: CPU\r\n"
    tables = []
    for text in (clean, typed):
        results(9, tmp_path, text)
        tables.append((tmp_path / "mes résultats/clipping.csv").read_text())
    assert tables[0] == tables[1]


def test_ctrl_c_keeps_finished_runs_and_leaves_no_complete_folder(tmp_path):
    marker = tmp_path / "mes résultats/results.json"
    marker.parent.mkdir()
    marker.write_text("{}")  # from an earlier run
    line = command(9, tmp_path, "-y", yaml.dump(QUICK | {"seeds": 200}))
    with subprocess.Popen(line, start_new_session=True, stderr=subprocess.DEVNULL) as process:
        while not (finished := list(tmp_path.glob("cache/runs/*/*.parquet"))):
            assert process.poll() is None
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode != 0 and not marker.exists() and all(path.exists() for path in finished)


@pytest.mark.parametrize("design", DESIGNS.values(), ids=list(DESIGNS))
def test_no_setting_of_an_experiment_is_ignored(design):
    usual = set(design(profile="quick").runs())

    def changes_the_runs(name, value):
        try:
            return set(design(profile="quick", **{name: value}).runs()) != usual
        except ValueError:
            return False

    for name in set(attrs.fields_dict(design)) - {"profile"}:
        values = [5, 0.37, 31, 64, "false", "svhn", "mnist", "amp", "constant"]
        assert any(changes_the_runs(name, value) for value in values), name
