"""A PROJECTION, not a measurement: Mill-19 Rubble with 40M Gaussians on 2 to 256 GPUs.

    python distributed/projection.py MODEL SCENE [--gpu-ms DRAWING ROWS]

It times each stage on a real model and measures how tall its splats are, which sets the size of
the messages. It then takes Rubble's pixels to be covered as many times over, by the splats that
--visible says are in view. On a CPU, --gpu-ms rescales the stages to a GPU's times for that model.
"""

import dataclasses
import statistics
from argparse import Namespace
from dataclasses import dataclass

import bands
import subject

from splatkit.core.photo import Photo
from splatkit.methods.context import Clock, Sample
from splatkit.methods.splats.method import SplatMethod
from splatkit.placements.placement import Placement
from splatkit.placements.sharded.placement import round_size
from splatkit.raster.bands import LOSS_MARGIN, Band
from splatkit.raster.spans import PIXEL_LOAD, ROW_LOAD, SPLAT_LOAD
from splatkit.training.step import Step

WIDTH, HEIGHT = 4591, 3436
# Two margins, and half a tile above the first.
SHARED_ROWS = 2 * LOSS_MARGIN + 8
# Of loads, counts, splats and colours, and three of gradients.
COLLECTIVES_PER_ROUND = 7
# A column and its two moments at SH degree 3; the stored gradient of a batch; a view in flight.
TABLE_BYTES, GRADIENT_BYTES, ROUND_BYTES = 3 * 236 + 12, 236, 104


@dataclass(frozen=True)
class Costs:
    """Milliseconds for each unit of load or each row, and the shape of the measured splats."""

    draw: float
    project: float
    unseen_update: float
    seen_update: float
    stored_update: float
    cover: float
    area: float
    height: float


def measure(method: SplatMethod, view: bands.Projection, gpu_ms: list[float] | None) -> Costs:
    table, device = view.table, view.table.device
    rows, visible = len(table), view.spans.count(0, view.height)
    covered = view.spans_for((0, 0)).loads.sum()
    spanned = view.spans_for((0, 1)).loads.sum() - covered
    load = view.spans.loads.sum() + PIXEL_LOAD * view.width * view.height

    draw = view.milliseconds(Band.whole(view.height))
    project = subject.milliseconds(lambda: view.step.project(view.view, table, view.splats), device)
    blind = view.sample.camera.resized(1, 1).replace(far=0.011)
    tiny = Sample(0, blind, Photo(view.sample.photo.rgb[:1, :1].contiguous()))

    def step(*batch: Sample) -> float:
        train = Step(method, Placement(table), len(batch))

        def work() -> None:
            train(batch, Clock(len(batch), 0.0, len(batch)))
            train.settle()

        return subject.milliseconds(work, device)

    unseen, whole = step(tiny), step(view.sample)
    seen = max(0.0, whole - draw - project - unseen)
    stored = step(tiny, tiny)
    on_rows = project + unseen + seen
    drawing, others = (gpu_ms[0] / draw, gpu_ms[1] / on_rows) if gpu_ms else (1.0, 1.0)
    per_row = (project / rows, unseen / rows, seen / visible, stored / rows)
    return Costs(
        drawing * draw / load,
        *(others * each for each in per_row),
        cover=covered / (view.width * view.height),
        area=covered / visible,
        height=spanned / visible,
    )


def project(costs: Costs, flags: Namespace, gpus: int, batch: int) -> tuple[float, float, float]:
    """Milliseconds a view, megabytes sent a view, and gigabytes of rows on each GPU."""
    rows, visible, pixels = flags.gaussians / gpus, flags.visible * flags.gaussians, WIDTH * HEIGHT
    height = costs.height * (costs.cover * pixels / visible / costs.area) ** 0.5
    load = pixels * (PIXEL_LOAD + costs.cover) + visible * (SPLAT_LOAD + ROW_LOAD * height)
    together = round_size(batch, gpus, int(flags.gaussians))
    cuts = (gpus - 1) / together
    drawing = flags.unevenness * costs.draw * load * (1 + cuts * SHARED_ROWS / HEIGHT) / gpus

    sent = bands.BYTES_PER_SPLAT * visible * (1 + cuts * (SHARED_ROWS + height) / HEIGHT)
    sent *= (gpus - 1) / gpus
    speed = flags.link_gbs if gpus <= flags.gpus_per_host else flags.network_gbs
    latency = flags.latency_ms * COLLECTIVES_PER_ROUND / together
    travel = sent / gpus / (speed * 1e6) + latency

    update = costs.unseen_update if batch == 1 else costs.stored_update / batch
    own = rows * (costs.project + update) + visible / gpus * costs.seen_update
    held = TABLE_BYTES + ROUND_BYTES if batch == 1 else TABLE_BYTES + GRADIENT_BYTES
    held += 0 if batch == 1 else 3 * together * ROUND_BYTES
    return drawing + travel + own + flags.host_ms, sent / 1e6, rows * held / 1e9


def main() -> None:
    parser = subject.parser(__doc__)
    parser.add_argument("--gpu-ms", type=float, nargs=2, metavar=("DRAWING", "ROWS"))
    assumptions = {"gaussians": 40e6, "visible": 0.05, "unevenness": 1.1, "gpus-per-host": 8}
    assumptions |= {"link-gbs": 150, "network-gbs": 20, "latency-ms": 0.15, "host-ms": 1.5}
    for name, value in assumptions.items():
        parser.add_argument(f"--{name}", type=float, default=value, help=f"assumed: {value:g}")
    flags = parser.parse_args()
    method, samples = subject.load(flags, 3)
    views = bands.projections(method, samples)
    each = [dataclasses.astuple(measure(method, view, flags.gpu_ms)) for view in views]
    costs = Costs(*map(statistics.fmean, zip(*each, strict=True)))
    print(f"PROJECTION, from {costs}")
    print("| GPUs | ms a view | MB sent a view | GB of rows a GPU | ms a view at batch 16 | GB |")
    print("|---" * 6 + "|")
    for gpus in (2**power for power in range(1, 9)):
        (ms, sent, held), (batched, _, more) = (project(costs, flags, gpus, b) for b in (1, 16))
        print(f"| {gpus} | {ms:.1f} | {sent:.0f} | {held:.1f} | {batched:.1f} | {more:.1f} |")


if __name__ == "__main__":
    main()
