"""Every figure of neural fields: python -m benchmarks.fields --data DATA --work DIR

DATA holds the captures lego, bonsai, caliterra, fern, fox and sceaux_photos. Results are added to
DIR/fields.json, so figures can be measured one at a time.
"""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro

import splatkit
from benchmarks.fields import probes, speed, subjects
from benchmarks.fields.clock import best_seconds
from splatkit.kernels.backend import choose_device, describe_device

_TOY_FIELD = "--steps 40 --nerf.batch 2048 --nerf.grid.log2-rows 10"
_TOY_FIT = "--steps 40 --batch 2048 --grid.log2-rows 10"


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path
    device: torch.device
    is_toy: bool = False

    def size(self, toy, on_cpu, on_gpu):
        return toy if self.is_toy else on_gpu if self.on_gpu else on_cpu

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def run(self, name: str, *words: object) -> dict:
        """In a process of its own, so that the peak memory is that command's."""
        flags = [*words, "--out", self.work / name, "--overwrite", "--device", self.device]
        subprocess.run([sys.executable, "-m", "splatkit", *map(str, flags)], check=True)
        return json.loads((self.work / name / "metrics.json").read_text())

    def nerf(self, name: str, on_cpu: str, on_gpu: str) -> dict:
        flags = self.size(_TOY_FIELD, on_cpu, on_gpu).split()
        return self.run(
            name, "train", "--scene", self.data / name, "--method", "nerf", "--eval", *flags
        )

    def fit(self, name: str, kind: str, file: str, write, on_cpu: str = "") -> dict:
        if not (self.work / file).exists():
            write(self, self.work / file)
        return self.run(
            name, "fit", kind, self.work / file, *self.size(_TOY_FIT, on_cpu, "").split()
        )


def frames(bench: Bench) -> dict:
    """Of the model that `lego` left, with the subject as tall in the picture as in its photos."""
    field, results = splatkit.load(bench.work / "lego", bench.device), {}
    for width, height in bench.size([(32, 18)], [(960, 540)], [(1920, 1080), (3840, 2160)]):
        camera = field.viewpoints[0].resized(height, height)
        camera = camera.replace(
            width=width, K=camera.K + torch.eye(3)[2] * torch.eye(3, 1) * (width - height) / 2
        )
        (seconds,) = best_seconds(
            bench.device, lambda camera=camera: splatkit.render(field, camera), rounds=2
        )
        results[f"{width}x{height}"] = {"fps": 1 / seconds}
    return results


FIGURES = {
    "lego": lambda bench: bench.nerf("lego", "--downscale 2 --time-limit 30", "--time-limit 30"),
    "bonsai": lambda bench: bench.nerf(
        "bonsai", "--downscale 4 --time-limit 30", "--time-limit 120"
    ),
    "gigapixel": lambda bench: bench.fit("gigapixel", "image", "mosaic.tif", subjects.write_mosaic),
    "sdf": lambda bench: bench.fit(
        "sdf", "sdf", "lattice.ply", subjects.write_lattice, "--steps 600 --batch 16384"
    ),
    "volume": lambda bench: bench.fit(
        "volume", "volume", "cloud.npy", subjects.write_cloud, "--steps 1200 --batch 16384"
    ),
    "probes_image": probes.image,
    "probes_mosaic": probes.mosaic,
    "probes_lego": probes.lego,
    "kernels": speed.kernels,
    "fusion": speed.fusion,
    "frames": frames,
}


def main(
    data: Path, work: Path, only: tuple[str, ...] = (), device: str = "auto", toy: bool = False
) -> None:
    """--toy only sees that each figure runs."""
    if unknown := set(only) - FIGURES.keys():
        sys.exit(f"{', '.join(unknown)}: no such figure. Use {', '.join(FIGURES)}.")
    work.mkdir(parents=True, exist_ok=True)
    bench, file = Bench(data, work, choose_device(device), toy), work / "fields.json"
    for name in only or FIGURES:
        found = {name: FIGURES[name](bench), f"{name}_hardware": describe_device(bench.device)}
        print(json.dumps(found), flush=True)
        results = (json.loads(file.read_text()) if file.exists() else {}) | found
        file.write_text(json.dumps(results, indent=2) + "\n")
        if name.startswith("probes"):
            probes.plot(results, work / "probes.svg")


if __name__ == "__main__":
    tyro.cli(main)
