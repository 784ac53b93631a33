"""Install splatkit as a user would, outside the checkout and without Node or nvcc, and use it.

python scripts/check_install.py wheel            a wheel built from the sdist, with no compiler left
python scripts/check_install.py git              from this repository's last commit
python scripts/check_install.py no-compiler      the same with no compiler, as for a GPU alone
python scripts/check_install.py wheel --extras   and then with every extra
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GIT_URL = "git+" + ROOT.as_uri().replace("file://", "file://localhost", 1)
sys.path.insert(0, str(ROOT))

from splatkit.kernels.cards import TESTED_TORCH  # noqa: E402

COMPILERS = re.compile(r"(.*-)?(cc|c89|c99|cpp|gcc|[cg]\+\+|clang(\+\+)?|as|ld|c?make)(-.*)?")
HIDDEN_PROGRAMS = {"node", "nodejs", "npm", "npx", "nvcc"}
MODULES_OF_EXTRAS = "OpenEXR, pillow_heif, open3d, onnxscript, tensorboardX"
HAS_CUDA_SOURCES = """
from splatkit.core.resources import resource_folder
assert list(resource_folder("cuda").glob("*.cu"))
"""


class Home:
    """A folder with a new environment, where commands run."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.programs = folder, folder / "environment" / "bin"
        venv.create(self.programs.parent, with_pip=True)
        path = f"{self.programs}{os.pathsep}{_programs_of_a_user(folder / 'programs')}"
        self.environment = {n: v for n, v in os.environ.items() if not n.startswith("PYTHON")}
        self.environment |= {"PATH": path, "PYTHONUNBUFFERED": "1"}

    def run(self, *words: object, fails: bool = False) -> str:
        command = list(map(str, words))
        print(" ".join(command), flush=True)
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment, capture_output=True, text=True
        )
        if bool(done.returncode) != fails:
            sys.exit(f"{done.stdout}{done.stderr}It ended with status {done.returncode}.")
        return done.stdout + done.stderr

    def pip(self, *words: object) -> None:
        self.run("pip", "install", *words)

    def remove_compilers(self) -> None:
        for link in (self.folder / "programs").iterdir():
            if COMPILERS.fullmatch(link.name):
                link.unlink()
        self.environment = {n: v for n, v in self.environment.items() if n not in ("CC", "CXX")}


def _programs_of_a_user(links: Path) -> Path:
    links.mkdir()
    for folder in map(Path, os.get_exec_path()):
        for program in folder.iterdir() if folder.is_dir() and ROOT not in folder.parents else ():
            link = links / program.name
            if program.name not in HIDDEN_PROGRAMS and not link.is_symlink():
                link.symlink_to(program)
    return links


def built_wheel(home: Home) -> Path:
    home.pip("build")
    # By default it builds the sdist, and the wheel from that.
    home.environment["SPLATKIT_REQUIRE_CPU_KERNELS"] = "1"
    home.run("python", "-m", "build", "--outdir", "dist", ROOT)
    return next(home.folder.glob("dist/*.whl"))


def use(home: Home, scene: Path | None) -> None:
    if scene is None:
        home.run("splatkit", "demo", "--out", "demo", "--steps", 30)
    flags = ["--scene", scene.resolve() if scene else "demo/scene", "--out", "run", "--eval"]
    flags += ["--downscale", 6] if scene else ["--downscale", 2, "--config", "classic"]
    print(home.run("splatkit", "train", *flags, "--steps", 200 if scene else 30))
    for name in ("small.skz", "page.html"):
        home.run("splatkit", "export", "run", name, "--steps", 2)
    view(home)
    if 'pip install ".[mesh]"' not in home.run("splatkit", "mesh", "run", "a.ply", fails=True):
        sys.exit("The error for a missing extra does not say how to add it.")


def view(home: Home) -> None:
    command = ["splatkit", "view", "small.skz", "--port", "0", "--no-open"]
    print(" ".join(command), flush=True)
    with subprocess.Popen(
        command, cwd=home.folder, env=home.environment, stdout=subprocess.PIPE, text=True
    ) as viewer:
        try:
            assert viewer.stdout
            address = next(found[0] for line in viewer.stdout if (found := _address(line)))
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            page = opener.open(address, timeout=30).read().decode()
            if "<script" not in page or "<canvas" not in page:
                sys.exit("The viewer's page has no script.")
        finally:
            viewer.send_signal(signal.SIGINT)


def _address(line: str) -> re.Match[str] | None:
    return re.search(r"http://127\.0\.0\.1:\d+(/[\w-]+)?", line)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("source", choices=["wheel", "git", "no-compiler"])
    parser.add_argument("--scene", type=Path, help="a capture to train, in place of the demo")
    parser.add_argument("--extras", action="store_true")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        source = built_wheel(home).as_uri() if flags.source == "wheel" else GIT_URL
        if flags.source != "git":
            home.remove_compilers()
        home.pip(f"splatkit @ {source}", f"torch=={TESTED_TORCH}")
        home.run("python", "-c", HAS_CUDA_SOURCES)
        if flags.source == "no-compiler":
            said = home.run("splatkit", "demo", "--device", "cpu", fails=True)
            if "without its CPU kernels" not in said:
                sys.exit(f"{said}That does not say why the CPU cannot be used.")
        else:
            use(home, flags.scene)
        if flags.extras:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            extras = ",".join(project["optional-dependencies"].keys() - {"dev"})
            home.pip(f"splatkit[{extras}] @ {source}", f"torch=={TESTED_TORCH}")
            home.run("python", "-c", f"import {MODULES_OF_EXTRAS}")
    print("The installed package works.")


if __name__ == "__main__":
    main()
