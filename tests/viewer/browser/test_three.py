"""The three.js plug-in, and its example page."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from splatkit.core.resources import resource_folder
from tests.viewer.browser.graphs import constant_graph, rows_of
from tests.viewer.browser.pages import CAMERA, cloud, from_data_url, node_modules, rendered, saved
from tests.viewer.browser.streams import exported, level_of
from tests.viewer.serving import pixels_of, psnr

VIEWER = resource_folder("viewer")
# The camera looks along -z from (0, 0, 3) at a wall through the origin.
DRAW = """async ({ url, orthographic, reversed }) => {
    const THREE = await import("three/webgpu");
    const { SplatRenderer } = await import("./build/plugin/index.js");
    window.made ??= {};
    const options = { reversedDepthBuffer: reversed };
    const renderer = made[reversed]?.renderer ?? new THREE.WebGPURenderer(options);
    await renderer.init();
    renderer.setSize(96, 64);
    const splats = (made[reversed] ??= new SplatRenderer(renderer));
    const camera = orthographic
        ? new THREE.OrthographicCamera(-1.5, 1.5, 1, -1, 0.1, 20)
        : new THREE.PerspectiveCamera(45, 1.5, 0.1, 20);
    camera.position.z = 3;
    const material = new THREE.MeshBasicMaterial({ color: "#3366cc" });
    const runtime = url.endsWith("onnx") ? await import("./onnx/ort.bundle.min.mjs") : undefined;
    const model = await splats.load(url, { runtime });
    const group = new THREE.Group().add(model);
    group.position.x = 0.25;
    const wall = new THREE.Mesh(new THREE.PlaneGeometry(9, 9), material);
    const scene = new THREE.Scene().add(group, wall);
    splats.render(scene, camera);
    const picture = renderer.domElement.toDataURL();
    model.dispose();
    return picture;
}"""


@pytest.fixture(scope="module", autouse=True)
def three(site):
    folder = node_modules("three")
    files = [*folder.glob("build/*.js"), folder / "examples/jsm/controls/OrbitControls.js"]
    for file in [*files, *VIEWER.glob("examples/*"), VIEWER / "build/plugin/index.js"]:
        site.files[f"/{file.relative_to(VIEWER).as_posix()}"] = file


@pytest.mark.parametrize("case", ["perspective", "orthographic", "reversed", "generator"])
def test_splats_and_meshes_hide_each_other(lab, case, request, tmp_path):
    model = cloud()
    model.log_scales.clamp_(max=-3)
    model = model[model.means[:, 2].abs() > 0.2]
    path = saved(model, tmp_path / "cloud.ply")
    if case == "generator":
        request.getfixturevalue("onnx_runtime")
        path = constant_graph(tmp_path / "cloud.onnx", rows_of(model, np.float32), {})
    options = {name: case == name for name in ("orthographic", "reversed")}
    picture = from_data_url(lab.page.evaluate(DRAW, {"url": lab.site.add(path), **options}))

    camera = CAMERA.replace(world_to_camera=[[1, 0, 0, 0.25], [0, -1, 0, 0], [0, 0, -1, 3]])
    if case == "orthographic":
        camera = camera.replace(K=[[32, 0, 48], [0, 32, 32], [0, 0, 1]], lens=case)
    model.background = (0.2, 0.4, 0.8)
    assert psnr(picture, rendered(model[model.means[:, 2] > 0], camera)) > 42


def test_the_example_page(site, open_page, tmp_path):
    model = cloud(200, 0)
    model.sh0[:] = model.sh0.new_tensor([-2, 2, -2])
    url = site.add(saved(model, tmp_path / "green.spz"))
    page = open_page(f"{site.url}examples/three.html?model=../{url}", width=160, height=120)
    page.get_by_text("200 Gaussians").wait_for()
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    red, green, _ = pixels_of(page.screenshot()).T
    assert np.sum(green > red + 80) > 200 and np.sum(red > green + 60) > 50


def test_the_package_holds_the_plug_in_and_its_licences():
    assert '"resolved"' not in (VIEWER / "package-lock.json").read_text()
    command = [shutil.which("npm"), "pack", "--dry-run", "--json", "--offline", "--ignore-scripts"]
    listing = json.loads(
        subprocess.run(command, cwd=VIEWER, capture_output=True, check=True).stdout
    )
    names = {file["path"] for file in listing[0]["files"]}
    assert {"src/three/api.d.ts", "build/plugin/index.js", "build/plugin/LICENSES.txt"} <= names
    assert not any(name.startswith(("src/app", "node_modules")) for name in names)


STREAM = """async (url) => {
    const THREE = await import("three/webgpu");
    const { SplatRenderer } = await import("./build/plugin/index.js");
    const renderer = new THREE.WebGPURenderer();
    await renderer.init();
    renderer.setSize(96, 64);
    const splats = new SplatRenderer(renderer);
    Object.assign(splats.budget, { gaussians: 4000, frameRate: 0 });
    const camera = new THREE.PerspectiveCamera(45, 1.5, 0.1, 20);
    camera.position.z = 0.9;
    const render = () => splats.render(scene, camera);
    const model = await splats.load(url, { onChange: render });
    model.position.set(-3, -3, 0);
    const scene = new THREE.Scene().add(model);
    scene.background = new THREE.Color("black");
    const first = model.drawn;
    render();
    while (model.isLoading) await new Promise((resolve) => setTimeout(resolve, 20));
    render();
    const result = [renderer.domElement.toDataURL(), first, model.drawn, model.gaussians];
    splats.dispose();
    return result;
}"""


def test_a_streamed_scene_refines_where_the_camera_looks(lab, tmp_path):
    index = exported(tmp_path)
    picture, first, drawn, gaussians = lab.page.evaluate(STREAM, lab.site.add(index))
    assert first <= 600 and 3000 < drawn <= 4000 and gaussians == 12_000
    camera = CAMERA.replace(world_to_camera=[[1, 0, 0, -3], [0, -1, 0, 3], [0, 0, -1, 0.9]])
    assert psnr(from_data_url(picture), rendered(level_of(index, 0), camera)) > 40
