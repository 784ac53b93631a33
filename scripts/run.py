"""Set up splatkit in .venv, and run it. See docs/install.md.

python scripts/run.py demo [FLAGS]     any splatkit command
python scripts/run.py test --quick     some tests of every layer, in two minutes on two cores
python scripts/run.py test [FLAGS]     all tests, side by side, with any flags of pytest
python scripts/run.py lint             formatting, lint and types; the browser's code needs npm
python scripts/run.py docs             the manual's reference, and its site in build/site
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

# A file's tests share their fixtures, and tests/conftest.py puts the longest files first.
SIDE_BY_SIDE = ["-n=auto", "--maxprocesses=8", "--dist=loadfile", "--no-loadscope-reorder"]
ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
VIEWER = ROOT / "viewer"
CONSTRAINTS = ROOT / "scripts" / "constraints.txt"
NATIVE_SUFFIXES = (".cpp", ".h", ".cu", ".cuh")
sys.path.insert(0, str(ROOT))


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__)
        return 0
    if sys.version_info < (3, 11):  # noqa: UP036
        print("splatkit needs Python 3.11 or newer.", file=sys.stderr)
        return 2
    command, *flags = arguments
    if status := install(developing=command in ("test", "lint", "docs")):
        print("Installing failed; see above, and docs/install.md.", file=sys.stderr)
        return status
    if command == "test":
        if "--quick" not in flags and install_viewer_tools():
            print("Without npm's packages, the ONNX and three.js tests skip.", file=sys.stderr)
        return run("python", "-m", "pytest", *SIDE_BY_SIDE, *flags, cwd=ROOT)
    if command == "lint":
        return lint()
    if command == "docs":
        return run("python", "scripts/reference.py", cwd=ROOT) or run("mkdocs", "build", cwd=ROOT)
    return run("splatkit", *arguments)


def install(developing: bool) -> int:
    """Install the checkout, unless nothing that the build reads has changed since last time."""
    torch, has_card = fitting_torch()
    inputs = [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", CONSTRAINTS, *ROOT.glob("cmake/*")]
    inputs += [path for path in native_files("cpu", "cuda") if path.suffix in (".cpp", ".h")]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    stamp = ENVIRONMENT / "splatkit-installed"
    wanted = f"{digest} {torch} {'dev' if developing else ''}"
    if stamp.exists() and stamp.read_text().startswith(wanted):
        return 0
    print(f"Installing splatkit into {ENVIRONMENT}. This takes a few minutes.", file=sys.stderr)
    if not any(PROGRAMS.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True)
    if developing or not has_card:
        os.environ["SPLATKIT_REQUIRE_CPU_KERNELS"] = "1"
    target = ".[dev]" if developing else "."
    pip = ("python", "-m", "pip", "install", "--quiet", "--constraint", str(CONSTRAINTS))
    status = run(*pip, *torch, "--editable", target, cwd=ROOT)
    if status == 0:
        stamp.write_text(wanted)
    return status


def fitting_torch() -> tuple[list[str], bool]:
    """pip's arguments for the PyTorch that this machine needs, and whether that is for a card."""
    from splatkit.core.errors import InputError
    from splatkit.kernels.cards import BUILDS, TESTED_TORCH, find_card

    from_pypi = [f"torch=={TESTED_TORCH}"]
    try:
        build = card.fitting_build() if (card := find_card()) else None
    except InputError:  # splatkit says why, each time that it takes the CPU.
        build = None
    if build is None or (build == BUILDS[0] and sys.platform == "linux"):
        return from_pypi, build is not None
    return build.pip_arguments(), True


def install_viewer_tools() -> int:
    """The viewer's linters, and the libraries that its tests load. Users need none of them."""
    stamp, lock = VIEWER / "node_modules" / ".package-lock.json", VIEWER / "package-lock.json"
    if stamp.exists() and stamp.stat().st_mtime >= lock.stat().st_mtime:
        return 0
    return npm("ci", "--ignore-scripts", "--no-audit", "--no-fund")


def npm(*arguments: str) -> int:
    if program := shutil.which("npm"):
        return subprocess.call([program, *arguments], cwd=VIEWER)
    print("npm is not on the PATH.", file=sys.stderr)
    return 1


def lint() -> int:
    native = [str(path) for path in native_files("cpu", "cuda", "tests")]
    checks = [
        ("ruff", "check", "."),
        ("ruff", "format", "--check", "."),
        ("mypy",),
        ("lint-imports", "--no-cache"),
        ("clang-format", "--dry-run", "--Werror", *native),
    ]
    statuses = [run(*check, cwd=ROOT) for check in checks]
    statuses.append(install_viewer_tools() or npm("run", "--silent", "check"))
    return max(map(abs, statuses))


def native_files(*folders: str) -> list[Path]:
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    return sorted(path for path in paths if path.suffix in NATIVE_SUFFIXES)


def run(program: str, *arguments: str, cwd: Path | None = None) -> int:
    with subprocess.Popen([str(PROGRAMS / program), *arguments], cwd=cwd) as process:
        while True:
            try:
                return process.wait()
            except KeyboardInterrupt:
                continue  # The program got the Ctrl-C too, and may be saving.


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
