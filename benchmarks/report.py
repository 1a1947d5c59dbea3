"""Markdown for results. They go to stdout, and progress to stderr."""

import os
import platform
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.rounds import Samples

ABSENT = "-"
_VECTOR_EXTENSIONS = ("sse4_2", "avx2", "f16c", "avx512f", "avx512_bf16", "asimd", "sve", "sve2")


def progress(message: str) -> None:
    """Says what is running, outside the report."""
    print(f"[{message}]", file=sys.stderr, flush=True)


def print_table(
    title: str, caption: str, header: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    """Prints a section of the report: a heading, a paragraph and a table."""
    lines = [header, ["---"] * len(header), *rows]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    print(f"## {title}\n\n{caption}\n\n{table}\n", flush=True)


def milliseconds(seconds: Samples) -> str:
    """Formats the median and quartiles of times."""
    return _with_spread(Samples(tuple(1e3 * value for value in seconds.values)))


def megabytes(num_bytes: float) -> str:
    """Formats a size."""
    return f"{num_bytes / 1e6:.1f} MB"


def ratio(samples: Samples, at_least: float | None = None, at_most: float | None = None) -> str:
    """Formats the median and quartiles of a ratio, beside its target if it has one."""
    return judged(_with_spread(samples), samples.median, at_least, at_most)


def judged(
    text: str, value: float, at_least: float | None = None, at_most: float | None = None
) -> str:
    """Adds to a figure's text whether it meets its target, if it has one."""
    if at_least is not None:
        return f"{text}; target ≥ {at_least:g}: {_verdict(value >= at_least)}"
    if at_most is not None:
        return f"{text}; target ≤ {at_most:g}: {_verdict(value <= at_most)}"
    return text


def usable_cores() -> int:
    """Returns the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def hardware() -> str:
    """Describes the processor, memory and system in one line."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    processor = _search("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    huge_pages = _search("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]") or "none"
    flags = (_search("/proc/cpuinfo", r"(?:flags|Features)\s*: (.*)") or "").split()
    vectors = ", ".join(flag for flag in _VECTOR_EXTENSIONS if flag in flags) or "unknown vectors"
    return (
        f"{processor} ({vectors}), {usable_cores()} cores, {memory:.0f} GiB, {platform.system()}, "
        f"transparent huge pages: {huge_pages}"
    )


def _search(path: str, pattern: str) -> str | None:
    match = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
    return match[1] if match else None


def _with_spread(samples: Samples) -> str:
    digits = 0 if samples.median >= 100 else 1 if samples.median >= 10 else 2
    lower, upper = samples.quartiles
    return f"{samples.median:.{digits}f} ({lower:.{digits}f} to {upper:.{digits}f})"


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"
