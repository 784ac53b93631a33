"""MkDocs hooks that bring the manual's files from outside docs/ into the site.

Links are written for the repository, so they work there too, and are turned into the site's here.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
_PAGES = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
    "distributed/README.md": "launchers.md",
}
_LISTINGS = ("examples/**/*.py", "viewer/src/three/api.d.ts", "splatkit/*/*.LICENSE.txt")
_LINK = re.compile(r"(?<=\]\()(?!https?:|#)([^)#\s]+)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, place in _PAGES.items():
        files.append(File.generated(config, place, abs_src_path=str(ROOT / source)))
    for path in sorted(path for pattern in _LISTINGS for path in ROOT.glob(pattern)):
        name = path.relative_to(ROOT).as_posix()
        text = f"# {name}\n\n````{path.suffix[1:]}\n{path.read_text('utf-8')}````\n"
        aside = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, _on_site(name), content=text, inclusion=aside))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    place = page.file.src_uri
    if place.startswith("source/"):
        return markdown
    sources = {at: source for source, at in _PAGES.items()}
    folder = posixpath.dirname(sources.get(place, f"docs/{place}"))

    def relinked(link: re.Match[str]) -> str:
        target = _on_site(posixpath.normpath(posixpath.join(folder, link[0])))
        return posixpath.relpath(target, posixpath.dirname(place) or ".")

    return _LINK.sub(relinked, markdown)


def _on_site(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return _PAGES.get(path, f"source/{path}.md")
