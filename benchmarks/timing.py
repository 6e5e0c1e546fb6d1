"""Timing side by side, and writing the table that docs/speed.md shows."""

import time
from collections.abc import Callable
from pathlib import Path

import torch

from sgd_bounds.devices import hardware

CPU = torch.device("cpu")


def race(
    contenders: dict[str, Callable[[], object]], *, repeats: int = 5, device: torch.device = CPU
) -> dict[str, float]:
    """The best time of each contender in seconds, after one warm-up call.

    They take turns, so that a busy machine slows all alike. On the CPU this is processor time on one thread.
    """
    torch.set_num_threads(1)

    def clock() -> float:
        if device.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize(device)
        return time.perf_counter()

    best = dict.fromkeys(contenders, float("inf"))
    for turn in range(repeats + 1):
        for name, call in contenders.items():
            start = clock()
            call()
            if turn:
                best[name] = min(best[name], clock() - start)
    return best


def write(name: str, rows: list[dict[str, str]], *, device: torch.device = CPU, folder: Path | None = None) -> None:
    """Print rows as a Markdown table and save it, with the hardware named, as results/NAME.md."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    threads = f" with {torch.backends.cpu.get_cpu_capability()}, one thread" if device.type == "cpu" else ""
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    text += f"\nMeasured on {hardware(device)}{threads}, torch {torch.__version__}.\n"
    print(text)
    folder = folder or Path(__file__).parent / "results"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.md").write_text(text, encoding="utf-8")
