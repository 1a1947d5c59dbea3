"""Lets MkDocs read the docstrings, and follow the links that work in a clone.

The README becomes the home page, and a linked file from outside `docs/` is copied into the site.
"""

import os
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
README = DOCS.parent / "README.md"
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


class SingleExample(griffe.Extension):
    """Griffe shows code as code only under the heading `Examples:`."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)


def place_in_site(path):
    if path == README:
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    # As text, a Markdown file needs no place in the navigation, and a browser shows a script.
    suffix = ".txt" if path.suffix in ("", ".md", ".py") else ""
    return f"repository/{path.relative_to(DOCS.parent).as_posix()}{suffix}"


def on_files(files, config):
    linked = {
        (page.parent / link).resolve()
        for page in [README, *DOCS.glob("*.md")]
        for link in LINK.findall(page.read_text())
    }
    for path in linked | {README}:
        if path.is_file() and not path.is_relative_to(DOCS):
            files.append(File.generated(config, place_in_site(path), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, page, **_):
    source = Path(page.file.abs_src_path)

    def relink(match):
        target = place_in_site((source.parent / match[0]).resolve())
        return os.path.relpath(target, Path(page.file.src_uri).parent)

    return LINK.sub(relink, markdown)
