"""What a streamed scene costs the page: downloads before its first picture, and memory in flight.

python benchmarks/browser/streaming.py OUT/lod-meta.json [--gpu] [--playcanvas] [--pictures DIR]

The scene may be splatkit's or another tool's. The camera flies low from corner to corner and back,
and waits at each stop until all that it asks for has arrived. Memory is the proportional set size
of all the browser's processes, which in software rendering includes the GPU's buffers. Needs Linux,
chromium and playwright; --playcanvas needs `npm ci` in viewer/.
"""

import argparse
import base64
import io
import json
import math
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from playwright.sync_api import Page, sync_playwright
from serving import SOFTWARE, WEBGPU

from splatkit.core.resources import resource_folder
from splatkit.exporting.page import built_page
from splatkit.viewer.access import LOOPBACK, address_of, listen
from splatkit.viewer.streams import files_of_stream
from splatkit.viewer.web_server import WebServer

# Streaming is held back until the first picture, so that only what that needs is counted.
OPEN = """async (url) => {
    window.app = await splatkit;
    const { stage, library } = app;
    const { gaussians } = stage.budget;
    stage.budget.gaussians = 0;
    await library.open([{ name: "lod-meta.json", url }]);
    await stage.idle();
    stage.budget.gaussians = gaussians;
    const [{ count, fullCount, packed, matrix }] = stage.scene.streams;
    const centres = new Float32Array(packed.geometry.buffer).filter((_, k) => k % 8 < 3);
    return { count, fullCount, matrix, centres: [...centres], up: stage.rig.up,
        background: stage.background };
}"""
# Drawing is what software is slow at, so a stop draws only its last frame, or none.
STOP = """async ([position, target, isDrawn]) => {
    const { stage } = app;
    const { draw } = Object.getPrototypeOf(stage.renderer);
    stage.renderer.draw = async () => {};
    stage.rig.goTo({ ...stage.rig.viewpoint, position, target });
    stage.rig.arrive();
    await stage.idle();
    if (!isDrawn) return {};
    stage.renderer.draw = draw;
    const picture = new Uint8Array(await (await stage.screenshot()).arrayBuffer()).toBase64();
    return { picture, drawn: stage.scene.streams[0].count, view: stage.view };
}"""
PLAYCANVAS = "async (job) => (await import('./playcanvas.js')).draw(job)"


class CountingFiles(dict[str, Path | bytes]):
    sent = 0

    def find(self, path: str) -> Path | bytes | None:
        if isinstance(file := self.get(path), Path):
            self.sent += file.stat().st_size
        return file


def browser_megabytes() -> float:
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss * ("chrom" in process.name())
    return total / 1e6


def flight(scene: dict, stops: int) -> list[tuple[list[float], list[float]]]:
    """Positions and targets along a diagonal of the ground, there and back."""
    matrix, up = np.reshape(scene["matrix"], (4, 4)).T, np.array(scene["up"])
    points = np.reshape(scene["centres"], (-1, 3)) @ matrix[:3, :3].T + matrix[:3, 3]
    low, high = np.quantile(points, [0.05, 0.95], axis=0)
    ground = np.median(points @ up)
    low, high = (corner + (ground - corner @ up) * up for corner in (low, high))
    height = max(np.linalg.norm(high - low) / 50, 1.5 * (np.quantile(points @ up, 0.99) - ground))
    ahead = 1.5 * height * (high - low) / np.linalg.norm(high - low)
    there = [(place, ahead) for place in np.linspace(low, high - ahead, stops // 2)]
    back = [(place, -ahead) for place in np.linspace(high, low + ahead, stops - stops // 2)]
    return [((at + height * up).tolist(), (at + to).tolist()) for at, to in there + back]


def in_playcanvas(page: Page, scene: dict, view: dict, budget: int) -> dict:
    to_camera = np.reshape(view["worldToCamera"], (4, 4)).T @ np.reshape(scene["matrix"], (4, 4)).T
    pose = np.linalg.inv(to_camera) @ np.diag([1, -1, -1, 1])
    job = {name: view[name] for name in ("width", "height", "near")}
    job["fieldOfView"] = math.degrees(2 * math.atan(view["height"] / 2 / view["fy"]))
    job |= {"url": "scene/lod-meta.json", "pose": pose.T.ravel().tolist(), "budget": budget}
    return page.evaluate(PLAYCANVAS, job | {"background": scene["background"]})


def decoded(result: dict, folder: Path | None, name: str) -> np.ndarray:
    picture = Image.open(io.BytesIO(base64.b64decode(result["picture"].rpartition(",")[2])))
    if folder:
        picture.save(folder / f"{name}.png")
    return np.asarray(picture.convert("RGB")) / 255


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", type=Path)
    parser.add_argument("--gpu", action="store_true", help="use the real GPU, in a window")
    parser.add_argument("--renderer", choices=["webgpu", "webgl"], default="webgpu")
    parser.add_argument("--size", type=int, nargs=2, default=(640, 360))
    parser.add_argument("--budget", type=int, default=1_000_000)
    parser.add_argument("--stops", type=int, default=24)
    parser.add_argument("--laps", type=int, default=1, help="with several, only their ends draw")
    parser.add_argument("--playcanvas", action="store_true", help="compare the last picture")
    parser.add_argument("--pictures", type=Path, help="a folder for each stop's picture")
    flags = parser.parse_args()

    scene_files = files_of_stream(flags.index) | {"lod-meta.json": flags.index}
    files = CountingFiles({f"/scene/{name}": path for name, path in scene_files.items()})
    files |= {"/index.html": built_page(), "/scene.json": json.dumps({"version": 1}).encode()}
    files["/playcanvas.html"] = b'<link rel="icon" href="data:,">'
    files["/playcanvas.js"] = Path(__file__).with_name("playcanvas.js")
    engine = resource_folder("viewer") / "node_modules/playcanvas"
    files["/playcanvas.mjs"] = engine / "build/playcanvas.mjs"
    with (
        listen(LOOPBACK, 0) as listener,
        WebServer(listener, LOOPBACK, files.find),
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("google-chrome"),
            headless=not flags.gpu,
            args=WEBGPU + ([] if flags.gpu else SOFTWARE),
        )
        print(f"Chromium {browser.version}, {'GPU' if flags.gpu else 'software rendering'}")
        page = browser.new_page(viewport=dict(zip(("width", "height"), flags.size, strict=True)))
        address = address_of(listener)
        page.goto(f"{address}?budget={flags.budget}&renderer={flags.renderer}")
        scene = page.evaluate(OPEN, f"{address}scene/lod-meta.json")
        size = sum(path.stat().st_size for path in scene_files.values())
        print(f"{scene['fullCount']:,} Gaussians in {size / 1e6:,.1f} MB")
        print(f"First picture: {files.sent / 1e6:.2f} MB with the page, {scene['count']:,} drawn")
        print(f"Memory then: {browser_megabytes():,.0f} MB")
        print("stop      drawn   downloaded      memory")
        for number, stop in enumerate(flight(scene, flags.stops) * flags.laps, 1):
            is_drawn = flags.laps == 1 or number % flags.stops == 0
            result = page.evaluate(STOP, [*stop, is_drawn])
            if not is_drawn:
                continue
            ours = decoded(result, flags.pictures, f"{number:02}")
            costs = f"{files.sent / 1e6:10,.0f} MB{browser_megabytes():9,.0f} MB"
            print(f"{number:4}{result['drawn']:11,}{costs}", flush=True)
        if flags.playcanvas:
            page.goto(f"{address}playcanvas.html")
            result = in_playcanvas(page, scene, result["view"], flags.budget)
            error = np.square(decoded(result, flags.pictures, "playcanvas") - ours).mean()
            likeness = f"{-10 * math.log10(error):.1f} dB from our picture"
            print(f"PlayCanvas draws {result['drawn']:,}, {likeness}")


if __name__ == "__main__":
    main()
