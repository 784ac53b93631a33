"""Streamed scenes in the page.

files/splat-transform.zip is `landscape(2400)` with a sky of 20 Gaussians, from its version 3.13.1:

    splat-transform fine.ply -d 25% coarse.ply
    splat-transform --lod-chunk-count 1 --lod-chunk-min 1 fine.ply -l 0 coarse.ply -l 1 \\
        sky.ply -l -1 lod-meta.json
"""

import functools
import json
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import splatkit
from splatkit.exporting.page import built_page
from tests.viewer.browser.pages import (
    camera_of,
    cloud,
    drop,
    from_data_url,
    node_modules,
    picture_of,
    rendered,
    saved,
    settle,
)
from tests.viewer.browser.streams import exported, landscape, level_of, over
from tests.viewer.serving import psnr

WHOLE = over(0, 0, 3)
SIZE = {"width": 256, "height": 192}
DRAWN = "app.stage.scene.streams[0].count"
GO_TO = """([position, target]) => {
    app.stage.rig.goTo({ ...app.stage.rig.viewpoint, position, target });
    app.stage.rig.arrive();
}"""


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("landscape"))


@pytest.fixture(scope="module")
def counts(index):
    return json.loads(index.read_text())["counts"]


def likeness(page, model):
    return psnr(picture_of(page), rendered(model, camera_of(page)))


def go_to(page, framing):
    page.evaluate(GO_TO, [framing.camera().position.tolist(), framing.centre.tolist()])
    return settle(page)


@pytest.mark.parametrize("webgpu", [True, False])
def test_detail_follows_the_camera_within_the_budget(site, open_page, index, counts, webgpu):
    url = site.show(index, framing=WHOLE, server="server/")
    page = settle(open_page(f"{url}?budget=1", webgpu=webgpu, **SIZE))
    assert page.locator("#backend").text_content() == ("WebGPU" if webgpu else "WebGL2")
    finest, coarsest = level_of(index, 0), level_of(index, len(counts) - 1)
    assert page.evaluate(DRAWN) == counts[-1] and likeness(page, coarsest) > 45

    page.evaluate("app.stage.budget.gaussians = 4000; window.seen = []")
    page.evaluate(f"app.stage.addEventListener('change', () => seen.push({DRAWN}))")
    for x, y in [(-3, 3.2), (3, 3.2), (-3, 3.2)]:
        go_to(page, over(x, y, 0.4))
        assert 3000 < page.evaluate(DRAWN) <= 4000
        assert likeness(page, finest) > 40 and likeness(page, coarsest) < 25
    assert max(page.evaluate("seen")) <= 5000

    page.evaluate("app.stage.budget.gaussians = 1e6")
    assert go_to(page, WHOLE).evaluate(DRAWN) == counts[0] and likeness(page, finest) > 45
    assert page.locator("#count").text_content() == "12,000 Gaussians"


COUNT_GPU_BYTES = """() => {
    const [device, live] = [app.stage.renderer.device, new Set()];
    const create = device.createBuffer.bind(device);
    device.createBuffer = (wanted) => {
        const buffer = create(wanted);
        buffer.destroy = () => live.delete(buffer) && GPUBuffer.prototype.destroy.call(buffer);
        return live.add(buffer) && buffer;
    };
    window.gpuBytes = () => [...live].reduce((sum, { size }) => sum + size, 0);
}"""


def test_a_flight_holds_no_more_than_its_first_stop(site, open_page, index):
    url = site.show(index, framing=over(0, 0, 500))
    page = settle(open_page(f"{url}?budget=2000", width=128, height=96))
    page.evaluate(COUNT_GPU_BYTES)
    held = [go_to(page, over(x, x, 0.3)).evaluate("gpuBytes()") for x in (-3, -1, 1, 3, 0, -3)]
    assert held[0] > 2000 * 64 and max(held) < 1.3 * held[0]


def test_workers_keep_only_the_files_last_used(lab, index):
    names = json.loads(index.read_text())["filenames"]
    first, second, third = [name for name in names if "/0_" in name][:3]
    downloads = lab.page.evaluate(
        """async ([folder, names]) => {
        const { packRanges } = await import("./src/stream/chunks.js");
        const downloads = [];
        for (const name of names) {
            const file = { name, url: folder + name };
            await packRanges(file, [{ offset: 0, count: 1 }], 2000);
            downloads.push(Boolean(file.blob));
        }
        return downloads;
    }""",
        [lab.site.url + lab.site.add(index.parent), [first, second, first, third, first, second]],
    )
    assert downloads == [True, True, False, True, False, True]


def test_a_distant_scene_needs_only_its_coarsest_level(site, open_page, index, counts):
    url = site.show(index, framing=over(0, 0, 500))
    for path in [path for path in site.files if "/0_" in path or "/1_" in path]:
        del site.files[path]  # Asking for one would be an error in the console.
    page = settle(open_page(url, **SIZE))
    assert page.evaluate(DRAWN) == counts[-1]
    assert go_to(page, over(0, 0, 70)).evaluate(DRAWN) > counts[-1]


def test_an_upright_export_is_drawn_and_picked_where_its_model_was(site, open_page, tmp_path):
    model = landscape(3000, 0)
    model.offset = (500000.5, 5000000.25, 300.0)
    splatkit.export(model, index := tmp_path / "lod-meta.json", steps=0, up="-y")
    page = settle(open_page(site.show(index), **SIZE))
    assert likeness(page, model) > 35
    page.evaluate("app.navigation.focusAt(128, 110)")
    x, y, z = np.subtract(settle(page).evaluate("app.stage.rig.goal.target"), model.offset)
    assert y < -0.5 and z == pytest.approx(0.3 * np.sin(x) * np.cos(y), abs=0.2)


def test_a_failing_level_is_stood_in_for_reported_and_retried(site, open_page, index, counts):
    url = site.show(index, framing=WHOLE)
    lost = {path: site.files.pop(path) for path in list(site.files) if "/0_" in path}
    page = settle(open_page(url, **SIZE))
    page.locator(".notice").wait_for()
    assert settle(page).evaluate(DRAWN) == counts[1] and likeness(page, level_of(index, 1)) > 45
    (notice,) = page.locator(".notice").all_inner_texts()
    assert "/meta.json: could not be downloaded (status 404)" in notice and "keeps trying" in notice
    site.files |= lost
    page.wait_for_function(f"() => {DRAWN} === {counts[0]}")
    assert all("404" in problem for problem in open_page.problems)
    open_page.problems.clear()


def test_indexes_that_cannot_be_shown(site, open_page, index, tmp_path):
    broken = shutil.copytree(index.parent, tmp_path / "scene") / index.name
    document = json.loads(index.read_text())
    leaf = {"bound": document["tree"]["bound"]}
    elsewhere = ["http://127.0.0.1:9/meta.json"] * len(document["filenames"])
    cases = {
        "version 2": {"version": 2},
        "lacks its tree": {"tree": None},
        "no Gaussians": {"tree": leaf},
        "no bounds": {"tree": {"lods": {"0": {"file": 0, "count": 1}}}},
        "rows that do not exist": {"tree": leaf | {"lods": {"0": {"file": 999, "count": 1}}}},
        "fewer Gaussians": {"tree": leaf | {"lods": {"0": {"file": 0, "count": 99999}}}},
        "needs the file http": {"filenames": elsewhere},
    }
    page = open_page(site.show(), width=64, height=64)
    file = {"name": index.name, "url": site.url + site.add(broken)}
    for message, change in cases.items():
        broken.write_text(json.dumps(document | change))
        settle(page).evaluate("(file) => app.library.open([file])", file)
        assert message in page.locator(".notice").last.text_content()
    assert page.evaluate("app.stage.scene.items.length") == 0


@pytest.fixture
def static_host(tmp_path):
    """Python's plain file server for `tmp_path`, open to other sites."""

    class Handler(SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("Access-Control-Allow-Origin", "*")
            super().end_headers()

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def theirs(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("files") / "splat-transform.zip", tmp_path / "a")
    return tmp_path / "a" / "lod-meta.json"


def test_splat_transforms_scene_from_another_host(open_page, static_host, theirs, tmp_path):
    shutil.copy(built_page(), tmp_path)
    # Under this name the same server is another site.
    url = static_host.replace("127.0.0.1", "localhost") + "a/lod-meta.json"
    page = settle(open_page(f"{static_host}?model={url}", **SIZE))
    assert page.locator("#count").text_content() == "2,420 Gaussians"
    assert likeness(page, level_of(theirs, 0)) > 45 and likeness(page, landscape(2400)) > 20

    reaches = "(url) => fetch(url).then(() => true, () => false)"
    assert page.evaluate(reaches, url)
    page.goto(static_host)
    assert not settle(page).evaluate(reaches, url)
    open_page.problems.clear()


def test_a_dropped_folder(site, open_page, theirs):
    page = settle(open_page(site.show(), **SIZE))
    drop(page, theirs.parent)
    assert likeness(page, level_of(theirs, 0)) > 45


def test_the_playcanvas_engine_opens_our_export(site, open_page, index, counts):
    site.files["/playcanvas.mjs"] = node_modules("playcanvas") / "build/playcanvas.mjs"
    site.files["/playcanvas.js"] = Path(__file__).parents[3] / "benchmarks/browser/playcanvas.js"
    camera = WHOLE.camera(0, 256, 192)
    pose = np.linalg.inv(camera.world_to_camera.numpy()) @ np.diag([1, -1, -1, 1])
    job = {"url": site.add(index), "pose": pose.T.ravel().tolist(), "near": camera.near}
    job |= {"fieldOfView": np.degrees(WHOLE.field_of_view), "background": [0, 0, 0], **SIZE}
    page = open_page(site.url + "lab.html", **SIZE)
    script = "async (job) => (await import('./playcanvas.js')).draw(job)"
    for budget, level in [(1e6, 0), (counts[-1], len(counts) - 1)]:
        result = page.evaluate(script, job | {"budget": budget})
        assert result["drawn"] == counts[level]
        assert psnr(from_data_url(result["picture"]), rendered(level_of(index, level), camera)) > 28


def test_the_budget_follows_the_frame_rate(lab):
    """On a device that draws 20,000 Gaussians a millisecond, and then on one ten times as fast."""
    settled = lab.page.evaluate("""async () => {
        const budget = new (await import("./src/stream/budget.js")).Budget();
        const layer = { visible: true, count: 5e4, packed: { count: 5e4 } };
        return [2e4, 2e5].map((speed) => {
            for (let frame = 0; frame < 1500; frame++) {
                layer.count += 0.2 * (budget.gaussians - layer.count);
                budget.pace([layer], Math.max(layer.count / speed, 1000 / 60));
            }
            return budget.gaussians;
        });
    }""")
    assert settled == [pytest.approx(2e4 * 1000 / 30, rel=0.15), 4e6]


def test_a_slow_device_draws_less_until_the_camera_rests(site, open_page, index, counts):
    page = settle(open_page(site.show(index, framing=WHOLE), **SIZE))
    assert page.evaluate(DRAWN) == counts[0]
    page.evaluate("""() => {
        app.stage.budget.frameRate = 1e4;
        window.turning = setInterval(() => app.stage.rig.turn(0.01, 0, false), 10);
    }""")
    page.wait_for_function(f"() => {DRAWN} < {counts[1]}")
    page.evaluate("clearInterval(turning)")
    page.wait_for_function(f"() => {DRAWN} === {counts[0]}")


def test_without_webgpu_the_page_draws_and_without_webgl_the_server_does(site, open_page, tmp_path):
    site.files["/elsewhere.html"] = b'<link rel="icon" href="data:,">'
    model = cloud(200)
    url = site.show(saved(model, tmp_path / "a.ply"), server="elsewhere.html")
    page = open_page(url, webgpu=False, **SIZE)
    assert likeness(page, model) > 45
    page.add_init_script("HTMLCanvasElement.prototype.getContext = () => null")
    page.reload()
    page.wait_for_url("**/elsewhere.html?why=no-webgl*")
