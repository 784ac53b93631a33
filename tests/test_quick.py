"""`python scripts/run.py test`, and the tests that it runs with --quick."""

import pkgutil
import re

import pytest

import splatkit
from scripts import run
from tests.conftest import QUICK_TESTS, ROOT


def source_of(test):
    path = ROOT / test.partition("::")[0]
    files = path.rglob("test_*.py") if path.is_dir() else [path]
    return "".join(file.read_text() for file in files)


@pytest.mark.parametrize("test", QUICK_TESTS)
def test_each_quick_test_exists(test):
    name = test.partition("::")[2]
    assert (f"def {name}(" if name else "def test_") in source_of(test)


def test_the_quick_tests_reach_every_layer():
    sources = "".join(map(source_of, QUICK_TESTS))
    used = set(re.findall(r"(?:from|import) splatkit(?:\.| import )(\w+)", sources))
    layers = {layer.name for layer in pkgutil.iter_modules(splatkit.__path__) if layer.ispkg}
    assert "splatkit.train(" in sources and layers - used <= {"api"}


@pytest.mark.parametrize("flags", [[], ["--quick"], ["-k", "x", "-x"]])
def test_tests_run_side_by_side_with_any_flags(monkeypatch, flags):
    commands = []
    monkeypatch.setattr(run, "install", lambda developing: 0)
    monkeypatch.setattr(run, "install_viewer_tools", lambda: 0)
    monkeypatch.setattr(run, "run", lambda *command, cwd: commands.append(list(command)) or 3)
    assert run.main(["test", *flags]) == 3
    assert commands == [["python", "-m", "pytest", *run.SIDE_BY_SIDE, *flags]]
