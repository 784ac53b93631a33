"""Count the instructions and bytes of a step and of a frame, and project their time on an H100.

python -m benchmarks.projection MODEL.ply SCENE [--gaussians 1000000] [--only step] [--lines 10]

It needs no GPU: the kernels are compiled for sm_90, and their PTX runs on the CPU.
"""

import argparse
import dataclasses
import functools
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import splatkit
from benchmarks.projection import h100, work
from benchmarks.projection.driver import SECTOR_BYTES, Launched
from splatkit.formats import read_model
from splatkit.scenes import load_scene
from splatkit.scenes.scene import world_camera

_WORK = ("step", "render", "player")
_MEGABYTE = 1e6 / SECTOR_BYTES
_COLUMNS = {
    "M instr.": lambda counts: counts.instructions / 1e6,
    "k longest": lambda counts: counts.longest_warp / 1e3,
    "M diverg.": lambda counts: counts.divergent / 1e6,
    "MB read": lambda counts: counts.read / _MEGABYTE,
    "MB written": lambda counts: counts.written / _MEGABYTE,
    "MB asked": lambda counts: counts.requested / _MEGABYTE,
    "M atomics": lambda counts: counts.atomics / 1e6,
}
_LEGEND = (
    "Means over the views, summed over a kernel's launches: instructions issued by all warps, and "
    "by the longest; shuffles that a warp reached in parts; distinct bytes read and written, and "
    "those asked for, in sectors of 32; sectors of atomics; and projected microseconds."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("scene", type=Path)
    parser.add_argument("--gaussians", type=int, help="split the model into a stand-in this large")
    parser.add_argument("--views", type=int, default=3, help="how many, spread over the scene")
    parser.add_argument("--size", type=int, nargs=2, help="of frames; by default twice the photos'")
    parser.add_argument("--only", nargs="+", choices=_WORK, default=_WORK)
    parser.add_argument("--lines", type=int, default=0, help="list so many lines of each kernel")
    flags = parser.parse_args()
    model, scene = read_model(flags.model), load_scene(flags.scene)
    if not 1 <= flags.views <= len(scene.views):
        parser.error(f"--views must be from 1 to {len(scene.views)}")
    title = f"{flags.model.name}, {len(model):,} Gaussians"
    if flags.gaussians:
        if flags.gaussians < len(model):
            parser.error(f"--gaussians must be at least the model's {len(model):,}")
        model = work.stand_in(model, flags.gaussians)
        title = f"a STAND-IN of {len(model):,} Gaussians, split from {flags.model.name}"
    views = [scene.views[i * len(scene.views) // flags.views] for i in range(flags.views)]
    scene = dataclasses.replace(scene, views=views)
    photo = views[0].camera.width, views[0].camera.height
    frame = flags.size or (2 * photo[0], 2 * photo[1])
    cameras = [world_camera(scene, view).resized(*frame) for view in views]
    counters = {
        "step": lambda: work.step(model, scene, flags.scene),
        "render": lambda: work.frames(lambda: functools.partial(splatkit.render, model), cameras),
        "player": lambda: work.frames(lambda: splatkit.Player(model).draw, cameras),
    }
    print(textwrap.fill(f"Counted on the CPU; times are PROJECTED. {_LEGEND}", 100))
    print(h100.ASSUMPTIONS)
    for name in flags.only:
        width, height = photo if name == "step" else frame
        launches, repeats = counters[name]()
        print(f"\n{name} at {width}x{height} on {len(views)} views of {title}")
        print_table(launches, repeats)
        print_lines(launches, flags.lines)


def print_table(launches: Sequence[Launched], repeats: int) -> None:
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    total: Counter[str] = Counter()
    for name, counts, _ in launches:
        row = {"launches": 1} | {title: figure(counts) for title, figure in _COLUMNS.items()}
        row |= {bound: seconds * 1e6 for bound, seconds in h100.bounds(counts).items()}
        row["H100 us"] = h100.seconds(counts) * 1e6
        rows[name].update(row)
        total.update(row)
    rows["total"] = total
    print(f"{'':24}" + "".join(f"{title:>11}" for title in total))
    for name, row in rows.items():
        figures = "".join(f"{figure / repeats:11.2f}" for figure in row.values())
        print(f"{name:24}{figures}", flush=True)


def print_lines(launches: Sequence[Launched], most: int) -> None:
    kernels: dict[str, Counter[str]] = defaultdict(Counter)
    for name, _, lines in launches:
        kernels[name].update(lines)
    for name, lines in kernels.items():
        if shares := [f"{at} {n / lines.total():.0%}" for at, n in lines.most_common(most) if n]:
            print(f"{name}: {', '.join(shares)}")


if __name__ == "__main__":
    main()
