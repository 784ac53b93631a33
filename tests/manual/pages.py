"""The manual's pages."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
GUIDES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("[do]*/README.md")),
]
PAGES = [*GUIDES, *sorted(ROOT.glob("docs/*/*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()
