"""For MkDocs: a file of the repository that the manual links to becomes a page of the site."""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, InclusionLevel

DOCS = Path(__file__).parent
_LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#]+")
_MOST_LINES = 400


def _in_the_site(path: Path) -> Path:
    if path.is_relative_to(DOCS):
        return path
    return DOCS / "source" / f"{path.relative_to(DOCS.parent)}.md"


def _linked_in(page: Path) -> list[Path]:
    return [(page.parent / link).resolve() for link in _LINK.findall(page.read_text())]


def _relinked(text: str, page: Path) -> str:
    here = _in_the_site(page).parent
    return _LINK.sub(
        lambda link: os.path.relpath(_in_the_site((page.parent / link[0]).resolve()), here), text
    )


def _as_a_page(path: Path) -> str:
    if path.suffix == ".md":
        return _relinked(path.read_text(), path)
    code = "".join(path.read_text().splitlines(True)[:_MOST_LINES])
    return f"# {path.relative_to(DOCS.parent)}\n\n````{path.suffix[1:]}\n{code}````\n"


def on_files(files: Any, config: Any) -> Any:
    pages = [*DOCS.rglob("*.md"), DOCS.parent / "CHANGELOG.md"]
    # One that is missing gets no page, which fails the build as any broken link does.
    outside = {each for page in pages for each in _linked_in(page) if not each.is_relative_to(DOCS)}
    for path in filter(Path.is_file, sorted(outside)):
        name = str(_in_the_site(path).relative_to(DOCS))
        files.append(
            File.generated(config, name, content=_as_a_page(path), inclusion=InclusionLevel.NOT_IN_NAV)
        )
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    return markdown if page.file.generated_by else _relinked(markdown, DOCS / page.file.src_uri)
