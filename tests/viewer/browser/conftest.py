"""The viewer's files on a local port, beside whatever a test puts there."""

import itertools
import json
import subprocess
from pathlib import Path

import pytest

from splatkit.core.resources import resource_folder
from splatkit.exporting.page import scene_manifest
from splatkit.formats.sog.bundle import LOD_META
from splatkit.viewer.access import LOOPBACK, address_of, listen
from splatkit.viewer.onnx_runtime import FILES
from splatkit.viewer.site import viewer_files
from splatkit.viewer.web_server import WebServer
from tests.viewer.browser.pages import Lab, node_modules, settle

LAB = b"""<link rel="icon" href="data:,"><script type="importmap">{"imports": {
"three/webgpu": "./node_modules/three/build/three.webgpu.js",
"three/tsl": "./node_modules/three/build/three.tsl.js"}}</script>"""


class Site:
    def __init__(self):
        self.url, self._numbers = "", itertools.count()
        own = viewer_files().items()
        self.files = {path: file for path, file in own if not path.startswith("/onnx/")}
        self.files |= {"/lab.html": LAB, "/lab.js": Path(__file__).with_name("lab.js")}
        built = resource_folder("viewer") / "build"
        self.files |= {f"/{p.relative_to(built).as_posix()}": p for p in built.glob("src/**/*.js")}

    def add(self, path):
        """Serves a file, or a folder's files, and returns its URL from the page."""
        folder, root = f"/files/{next(self._numbers)}/", path if path.is_dir() else path.parent
        for file in root.rglob("*.*") if path.is_dir() or path.name == LOD_META else [path]:
            self.files[folder + file.relative_to(root).as_posix()] = file
        return folder[1:] + ("" if path.is_dir() else path.name)

    def show(self, *paths, title="test", **options):
        """Makes the page open these files, and returns its URL."""
        manifest = scene_manifest(title, {path.name: self.add(path) for path in paths}, **options)
        self.files["/scene.json"] = json.dumps(manifest).encode()
        return self.url


@pytest.fixture(scope="session", autouse=True)
def bundle():
    """No test here runs a bundle that is older than the sources."""
    node_modules("esbuild")
    subprocess.run(["node", resource_folder("viewer") / "build.js"], check=True)


@pytest.fixture(scope="session")
def site(bundle):
    site = Site()
    with listen(LOOPBACK, 0) as listener, WebServer(listener, LOOPBACK, site.files.get):
        site.url = address_of(listener)
        yield site


@pytest.fixture(scope="module")
def lasting_lab(site, open_lasting_page):
    return Lab(site, open_lasting_page(site.url + "lab.html", width=64, height=64))


@pytest.fixture
def lab(lasting_lab, open_lasting_page):
    yield lasting_lab
    open_lasting_page.check()


@pytest.fixture(scope="module")
def lasting_tab(site, open_lasting_page):
    return open_lasting_page(site.url + "lab.html", webgpu=False, device_scale_factor=0.1)


@pytest.fixture
def visit(lasting_tab, open_lasting_page):
    """Loads a URL anew in a tab that a module's tests share. WebGL2 starts sooner than WebGPU."""

    def visit(url):
        # A page that comes to rest rewrites its address, which would interrupt the next line.
        lasting_tab.evaluate("() => { history.replaceState = () => {}; }")
        lasting_tab.goto("about:blank")
        lasting_tab.goto(url)
        return settle(lasting_tab)

    yield visit
    open_lasting_page.check()


@pytest.fixture(scope="module")
def onnx_runtime(site):
    """Serves it for one module's tests."""
    files = {f"/onnx/{name}": node_modules("onnxruntime-web") / "dist" / name for name in FILES}
    site.files |= files
    yield
    for path in files:
        del site.files[path]
