"""Every command, and every public function on a small input and on one ten times as large."""

import os
import subprocess
import sys
import tempfile
import time

import torch
from timing import race, write
from torch import nn

import sgd_bounds as sb
from sgd_bounds.symbolic.catalogue import NAMES

COMMANDS = [
    "--help",
    "init chapters",
    "status",
    "run clipping --profile quick",
    "run clipping --profile quick --set epochs=60",
    "claims",
    "figures one --chapter 7",
    "figures all",
]


def commands():
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"SGD_BOUNDS_CACHE": folder, "SGD_BOUNDS_DATA": "", "HF_HOME": folder}
        environment["OMP_NUM_THREADS"] = "1"
        for command in COMMANDS:
            start = time.perf_counter()
            line = [sys.executable, "-m", "sgd_bounds", *command.split()]
            subprocess.run(line, cwd=folder, env=environment, check=True, capture_output=True)
            yield {"Command": f"`sgd-bounds {command}`", "Time": f"{time.perf_counter() - start:.2f} s"}


def functions(n):
    torch.manual_seed(0)
    loss, data = nn.CrossEntropyLoss(), (torch.randn(n, 784), torch.randint(10, (n,)))
    test, dataset = (torch.randn(n, 784), data[1]), torch.utils.data.TensorDataset(*data)

    def make():
        return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    def plain(model, loss_fn, inputs, targets):
        loss_fn(model(inputs), targets).backward()

    def fit(model, dataset=dataset, backward=plain, optimizer=None, clip=None):
        optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05)
        for rows in torch.randperm(len(dataset)).split(50):
            optimizer.zero_grad()
            backward(model, loss, *dataset[rows])
            if clip:
                clip.step()
            optimizer.step()

    def tracked(model):
        with sb.Tracker(model, optimizer := torch.optim.SGD(model.parameters(), 0.05)) as tracker:
            fit(model, optimizer=optimizer)
        tracker.report(loss, data, test)

    problem = make(), loss, data
    calls = {
        "`gradient_norms`": lambda: sb.gradient_norms(*problem),
        "`gradient_dispersion`": lambda: sb.gradient_dispersion(*problem, batch_size=50),
        "`hessian_trace`": lambda: sb.hessian_trace(*problem),
        "`flatness`, to 1%": lambda: sb.flatness(*problem, sigma=0.03),
        "`gradient_sensitivity`, to 1%": lambda: sb.gradient_sensitivity(*problem, sigma=0.03),
        "One plain epoch, for comparison": lambda: fit(make()),
        "`DynamicClip`, one epoch": lambda: fit(model := make(), clip=sb.DynamicClip(model.parameters())),
        "`gmp_backward`, one epoch": lambda: fit(make(), backward=sb.gmp_backward),
        "`Tracker`, one epoch and its report": lambda: tracked(make()),
        "`endpoint_bound`, one epoch a fit": lambda: sb.endpoint_bound(make, fit, loss, data, test),
    }
    return race(calls, repeats=1)


def derivations():
    for label, names in [("Lemma 1", ["lemma-1"]), (f"All {len(NAMES)} results", NAMES)]:
        start = time.process_time()
        for name in names:
            sb.derive(name)
        yield {"`derive`": label, "Time": f"{time.process_time() - start:.2f} s"}


if __name__ == "__main__":
    write("derivations", list(derivations()))
    write("commands", list(commands()))
    small, large = functions(1000), functions(10_000)
    rows = [{"Function": x, "1,000 examples": f"{small[x]:.3f} s", "10,000": f"{large[x]:.3f} s"} for x in small]
    write("functions", rows)
