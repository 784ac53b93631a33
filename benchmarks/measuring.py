"""How far distances that are clicked in the browser's page lie from the truth.

    splatkit synth object data/object --depths
    splatkit train --scene data/object --out runs/object --eval --capture.depths off
    python benchmarks/measuring.py runs/object

The page takes the view of each held-out photo in turn, and the mouse clicks pairs of points that
are at least a third of the picture apart. On a generated scene they are true surface points off the
outlines, either at corners of the texture, where people measure, or anywhere. On any other they are
the solved points, which also seeded the run, and of which some are hidden.
Needs chromium and playwright. Exits with 1 where the first median is over the limit.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, sync_playwright
from scipy.ndimage import maximum_filter, uniform_filter

from splatkit.api.inputs import scene_for
from splatkit.exporting.page import scene_manifest
from splatkit.exporting.region import back_project
from splatkit.scenes import Scene, View
from splatkit.viewer.access import LOOPBACK, address_of, listen
from splatkit.viewer.site import viewer_files
from splatkit.viewer.web_server import WebServer

LIMIT = 0.01
LOOK = """async (view) => {
  const { stage } = await splatkit;
  stage.rig.goTo(view, view.right);
  stage.rig.arrive();
  await stage.idle();
  return stage.view;
}"""
READ = """async () => {
  const { tool } = (await splatkit).surveyor;
  await tool.settled;
  const text = document.getElementById("survey-result").textContent;
  tool.undo();
  tool.start();
  return text;
}"""


def targets_in(scene: Scene, view: View) -> dict[str, np.ndarray]:
    """Points [N, 3] to click, by their kind."""
    if not (path := scene.path / "depths" / f"{Path(view.name).stem}.npy").is_file():
        return {"solved points": scene.points.double().numpy() + scene.offset}
    depth = np.load(path)
    is_inside = maximum_filter(np.hypot(*np.gradient(depth)), 3) < 0.05 * depth
    down, across = np.gradient(view.image.numpy(), axis=(0, 1))
    xx, xy, yy = (
        uniform_filter((a * b).sum(2), 3)
        for a, b in ((across, across), (across, down), (down, down))
    )
    cornerness = (xx + yy) / 2 - np.hypot((xx - yy) / 2, xy)  # Shi and Tomasi's.
    is_corner = cornerness > np.quantile(cornerness[is_inside], 0.9)
    points = back_project(view.camera, depth)
    return {"corners": points[is_inside & is_corner], "anywhere": points[is_inside]}


def errors_in(page: Page, view: View, points: np.ndarray, pairs: int) -> list[float]:
    """Of distances, as shares of the true ones. Infinite where the page finds no surface."""
    right, down, forward = view.camera.world_to_camera[:3, :3].numpy()
    eye = view.camera.position.numpy()
    ahead = np.median((points - eye) @ forward)
    angle = 2 * np.degrees(np.arctan(view.camera.height / 2 / view.camera.K[1, 1].item()))
    vectors = {"position": eye, "target": eye + ahead * forward, "up": -down, "right": right}
    shown = page.evaluate(
        LOOK, {k: v.tolist() for k, v in vectors.items()} | {"fieldOfView": angle}
    )
    local = np.column_stack([points, np.ones(len(points))]) @ np.reshape(
        shown["worldToCamera"], (4, 4)
    )
    size = np.array([shown["width"], shown["height"]])
    pixels = shown["fx"] * local[:, :2] / local[:, 2:3] + size / 2
    rows = np.flatnonzero((local[:, 2] > 0) & (np.abs(pixels / size - 0.5) < 0.48).all(1))
    ends = np.random.default_rng(0).choice(rows, (100 * pairs, 2))
    ends = ends[np.linalg.norm(np.diff(pixels[ends], axis=1)[:, 0], axis=1) > size.min() / 3]
    errors = []
    for pair in ends[:pairs]:
        for row in pair:
            page.mouse.click(*pixels[row].tolist())
        name, value, *_ = page.evaluate(READ).split()
        truth = np.linalg.norm(np.diff(points[pair], axis=0))
        errors.append(abs(float(value) / truth - 1) if name == "distance" else np.inf)
    return errors


def measure(page: Page, run: Path, views: int, pairs: int) -> dict[str, np.ndarray]:
    """`page` is the viewer with nothing open."""
    scene = scene_for(run, None)
    page.evaluate("splatkit.then(() => {})")
    page.locator("#chooser").set_input_files(run / "scene.ply")
    page.locator("#measure").click()
    page.add_style_tag(content="body > :not(canvas) { visibility: hidden }")
    errors: dict[str, list[float]] = {}
    for view in scene.test[:: -(-len(scene.test) // views)]:
        for kind, points in targets_in(scene, view).items():
            errors.setdefault(kind, []).extend(errors_in(page, view, points, pairs))
    return {kind: np.array(found) for kind, found in errors.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="trained with --eval")
    parser.add_argument("--views", type=int, default=5)
    parser.add_argument("--pairs", type=int, default=20, help="in each view")
    flags = parser.parse_args()
    files = viewer_files() | {"/scene.json": json.dumps(scene_manifest("", {})).encode()}
    with (
        listen(LOOPBACK, 0) as port,
        WebServer(port, LOOPBACK, files.get),
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--use-angle=swiftshader"]
        )
        # Picking does not read the picture, which software draws slowly.
        page = browser.new_page(viewport={"width": 800, "height": 600}, device_scale_factor=0.1)
        page.goto(f"{address_of(port)}?renderer=webgl")
        errors = measure(page, flags.run, flags.views, flags.pairs)
    for kind, found in errors.items():
        median, most = np.quantile(found, [0.5, 0.9], method="nearest")
        within = f"{(found < LIMIT).mean():.0%} of {len(found)} within {LIMIT:.0%}"
        print(f"{kind:14} median {median:.2%}, 90% within {most:.2%}; {within}")
    return int(np.median(next(iter(errors.values()))) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
