"""Finding and running the Python blocks of a manual's pages."""

import re


def pages_under(root):
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def run(name, blocks):
    """Runs a page's blocks top to bottom, and returns the names that they made."""
    names = {"__name__": "__main__"}
    exec(compile("\n".join(blocks), name, "exec"), names)
    return names
