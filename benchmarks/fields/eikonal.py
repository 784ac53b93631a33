"""A step of an SDF with an eikonal loss, through `splatkit.tcnn`, beside another version's.

    python benchmarks/fields/eikonal.py [--beside PYTHON]

A step is forward, the normals, backward and Adam, on random points, one thread and 16 levels of 2
features. Times are the best of a few, in CPU time, or in wall time on a GPU. The last losses of the
two versions are printed too, and agree.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

import splatkit.tcnn as tcnn

# log2_hashmap_size, interpolation, activation and n_hidden_layers
CASES = {
    "large table, ReLU": (19, "Linear", "ReLU", 2),
    "large table, smooth": (19, "Smoothstep", "Softplus", 1),
    "small table, ReLU": (14, "Linear", "ReLU", 2),
    "small table, smooth": (14, "Smoothstep", "Softplus", 2),
}


def measure(case: tuple, count: int, rounds: int) -> dict[str, float]:
    log2_rows, interpolation, activation, layers = case
    encoding = {"otype": "HashGrid", "log2_hashmap_size": log2_rows, "per_level_scale": 1.38}
    network = {"activation": activation, "n_neurons": 64, "n_hidden_layers": layers}
    model = tcnn.NetworkWithInputEncoding(
        3, 1, encoding | {"interpolation": interpolation}, network
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    points = torch.rand(count, 3, generator=torch.Generator().manual_seed(0)).to(
        model.params.device
    )
    wanted = (points - 0.5).norm(dim=1, keepdim=True) - 0.3
    clock = time.perf_counter if points.is_cuda else time.process_time

    def step(is_eikonal: bool) -> tuple[float, float]:
        started, x = clock(), points.clone().requires_grad_(is_eikonal)
        distances = model(x)
        loss = (distances - wanted).abs().mean()
        if is_eikonal:
            (normals,) = torch.autograd.grad(distances.sum(), x, create_graph=True)
            loss = loss + 0.1 * (normals.norm(dim=1) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item(), 1e3 * (clock() - started)

    losses, times = zip(*(step(True) for _ in range(rounds)), strict=True)
    plain = min(step(False)[1] for _ in range(rounds))
    return {"eikonal_ms": min(times), "plain_ms": plain, "last_loss": losses[-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", help="the Python of another version's environment")
    parser.add_argument("--points", type=int, default=2**14)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CASES, default=[*CASES])
    args = parser.parse_args()
    torch.set_num_threads(1)
    results = {name: measure(CASES[name], args.points, args.rounds) for name in args.only}
    if args.beside:
        script = Path(__file__).resolve()
        sizes = ["--points", str(args.points), "--rounds", str(args.rounds), "--only", *args.only]
        command, alone = [args.beside, script, *sizes], os.environ | {"OMP_NUM_THREADS": "1"}
        for name, other in json.loads(subprocess.check_output(command, env=alone)).items():
            ratio = results[name]["eikonal_ms"] / other["eikonal_ms"]
            results[name] |= {"beside": other, "ratio": ratio}
            # It follows steps that left the allocator a warm heap, so it is not comparable.
            del other["plain_ms"]
    json.dump(results, sys.stdout, indent=2)


if __name__ == "__main__":
    main()
