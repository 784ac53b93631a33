"""The manual as a whole: its site, its generated reference, and the names that its prose uses."""

import re
import shutil
import subprocess
import sys

import pytest

from scripts import reference
from splatkit.cli.main import COMMANDS, main
from splatkit.cli.train import BRIEF_HELP
from tests.manual.pages import GUIDES, PAGES, ROOT, name_of

FLAG = re.compile(r"(?<![\w-])--[a-z][\w.-]*\w")
OF_OTHER_PROGRAMS = {"--help-all", "--install", "--nodes", "--quick", "--report-api-errors"}


@pytest.fixture(scope="module")
def actions():
    return [(name, action) for name in COMMANDS for action in reference.parser_of(name)._actions]


def build(root, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", site]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


def test_the_site_builds_with_no_dead_link(tmp_path):
    built = build(ROOT, tmp_path)
    assert built.returncode == 0, built.stderr
    assert 'href="tutorial.html"' in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize("link", ["nowhere.md", "install.md#nowhere", "../examples/nowhere.py"])
def test_a_dead_link_fails_the_build(tmp_path, link):
    for folder in ("docs", "scripts", "distributed"):
        (tmp_path / folder).mkdir()
    shutil.copy(ROOT / "scripts/site_hooks.py", tmp_path / "scripts")
    (tmp_path / "mkdocs.yml").write_text((ROOT / "mkdocs.yml").read_text().partition("nav:")[0])
    for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "distributed/README.md"):
        (tmp_path / name).write_text("# A page\n")
    (tmp_path / "docs/install.md").write_text(f"# A page\n\n[A link]({link})\n")
    built = build(tmp_path, tmp_path / "site")
    assert built.returncode and "nowhere" in built.stderr


def test_the_reference_is_current():
    for name, text in reference.pages().items():
        stored = (reference.FOLDER / name).read_text("utf-8")
        assert stored == text, "Run python scripts/run.py docs"


def test_every_flag_and_public_name_is_explained(actions):
    assert [(name, a.dest) for name, a in actions if not reference.described(a)[0]] == []
    assert [name for _, name, value in reference.public_names() if not value.__doc__] == []


def test_the_help_of_train_fits_on_a_screen_and_leads_to_the_rest(actions, capsys):
    flags = {flag for name, action in actions if name == "train" for flag in action.option_strings}
    assert main(["train", "--help"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert set(FLAG.findall(BRIEF_HELP)) - flags == {"--help-all"}
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help-all"])
    assert flags <= {"-h", *FLAG.findall(capsys.readouterr().out)}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_flags_and_files_that_a_page_names_exist(page, actions):
    text = page.read_text("utf-8")
    known = {flag for _, action in actions for flag in action.option_strings} | OF_OTHER_PROGRAMS
    known |= {flag.rpartition(".")[0] for flag in known}
    for folder in ("benchmarks", "distributed", "offload", "scripts"):
        if re.search(rf"{folder}[./]", text):
            sources = (path.read_text("utf-8") for path in (ROOT / folder).rglob("*.py"))
            source = "\n".join(sources)
            typed = [name.replace("_", "-") for name in re.findall(r"^    (\w+): ", source, re.M)]
            known |= {*FLAG.findall(source), *(f"--{no}{n}" for n in typed for no in ("", "no-"))}
    assert set(FLAG.findall(text)) - known == set()
    folders = "splatkit|benchmarks|distributed|offload|scripts|tests|cuda|cpu|examples"
    files = re.findall(rf"(?<![\w/])((?:{folders})/[\w/]+\.(?:py|cu|h))\b", text)
    assert [name for name in files if not (ROOT / name).is_file()] == []


def test_the_guides_are_short():
    assert sum(len(page.read_text("utf-8").split()) for page in GUIDES) <= 14_000
