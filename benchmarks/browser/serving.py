"""An empty page on a local port, with splatkit's viewer and its peers from npm beside it."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from splatkit.core.cache import cache_folder
from splatkit.core.resources import resource_folder
from splatkit.viewer.access import LOOPBACK, address_of, listen
from splatkit.viewer.site import viewer_files
from splatkit.viewer.web_server import WebServer

PEERS = ["@sparkjsdev/spark@2.4.0", "@playcanvas/supersplat-viewer@1.44.0", "three@0.188.0"]
WEBGPU = ["--enable-unsafe-webgpu", "--enable-features=Vulkan"]
SOFTWARE = ["--use-vulkan=swiftshader", "--use-angle=swiftshader"]
PAGE = b"""<!DOCTYPE html><link rel="icon" href="data:,"><body style="margin: 0; height: 100vh">
<script type="importmap">{"imports": {"three": "./peers/three/build/three.module.js",
"three/addons/": "./peers/three/examples/jsm/"}}</script>"""


def peer_files() -> dict[str, Path]:
    folder = cache_folder() / "browser-peers"
    options = ["--prefix", str(folder), "--ignore-scripts", "--legacy-peer-deps", "--silent"]
    subprocess.run([shutil.which("npm") or "npm", "install", *options, *PEERS], check=True)
    root = folder / "node_modules"
    return {f"/peers/{path.relative_to(root).as_posix()}": path for path in root.rglob("*.*")}


def module_files() -> dict[str, Path]:
    """The viewer's sources, built so that a page can import each. It needs `npm ci` in viewer/."""
    viewer = resource_folder("viewer")
    subprocess.run(["node", viewer / "build.js"], check=True)
    root = viewer / "build"
    return {f"/{path.relative_to(root).as_posix()}": path for path in root.glob("src/**/*.js")}


@contextmanager
def served(files: dict[str, Path | bytes], with_peers: bool) -> Iterator[str]:
    """The page's address. What is added to `files` later is served too."""
    files |= {**module_files(), **viewer_files(), "/index.html": PAGE}
    files |= peer_files() if with_peers else {}
    files["/viewers.js"] = Path(__file__).with_name("viewers.js")
    with listen(LOOPBACK, 0) as listener, WebServer(listener, LOOPBACK, files.get):
        yield address_of(listener)
