"""Timing. On one CPU thread it is the process's own time, so other work does not count."""

import time

import torch


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    alone = device.type == "cuda" or torch.get_num_threads() > 1
    return time.perf_counter() if alone else time.process_time()


def best_seconds(device: torch.device, *works, rounds: int = 3) -> list[float]:
    """The works take turns, so that a busy spell does not fall on one of them alone."""
    repeats, best = 20 if device.type == "cuda" else 1, [float("inf")] * len(works)
    for work in works if device.type == "cuda" else ():
        work()
    for _ in range(rounds):
        for index, work in enumerate(works):
            started = now(device)
            for _ in range(repeats):
                work()
            best[index] = min(best[index], (now(device) - started) / repeats)
    return best
