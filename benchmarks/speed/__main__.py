"""Measure training and rendering, beside gsplat where there is a GPU, and write JSON.

python -m benchmarks.speed --data ../shared --out speed.json [--only step render]

DATA holds data/bonsai, data/caliterra and models/bonsai-120k.ply.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from benchmarks.speed import cpu_figures, gpu_figures, scaling
from benchmarks.speed.bench import Bench
from splatkit.kernels.backend import choose_device, describe_device


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--out", type=Path, default=Path("speed.json"))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", nargs="+", help="names of figures; by default all for the device")
    parser.add_argument("--toy", action="store_true", help="only see that each figure runs")
    flags = parser.parse_args()
    device = choose_device(flags.device)
    figures = (gpu_figures if device.type == "cuda" else cpu_figures).FIGURES | scaling.FIGURES
    if unknown := set(flags.only or ()) - figures.keys():
        parser.error(f"no figure {', '.join(unknown)}; there are {', '.join(figures)}")

    results = {"hardware": describe_device(device), "commit": _commit(), "torch": torch.__version__}
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(flags.data, device, Path(scratch), flags.toy)
        for name in flags.only or figures:
            try:
                results[name] = figures[name](bench)
            except Exception:  # Machine time is dear, so the other figures are still taken.
                results[name], failures = {"error": traceback.format_exc()}, failures + 1
            print(name, json.dumps(results[name]), flush=True)
            flags.out.write_text(json.dumps(results, indent=2) + "\n")
    return min(failures, 1)


def _commit() -> str | None:
    try:
        command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


if __name__ == "__main__":
    sys.exit(main())
