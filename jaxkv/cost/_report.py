"""What `audit` returns, and how it reads."""

import collections
import dataclasses
import textwrap
from collections.abc import Iterable

from ._causes import REMEDIES

_PLURALS = {"copy": "copies", "pass": "passes", "transfer": "transfers"}


@dataclasses.dataclass(frozen=True)
class Finding:
    """One operation that costs a whole table.

    Attributes:
        table: The argument, such as `params['users']`.
        kind: `"copy"`, `"pass"`, or `"transfer"` between devices.
        cause: The likely cause in a few words, such as `"no donation"`.
        bytes: The size of what is copied, passed over or received, on one device.
        operation: JAX's name for the operation, or else XLA's.
    """

    table: str
    kind: str
    cause: str
    bytes: int
    operation: str

    @property
    def remedy(self) -> str:
        """What the cause means, and what to change."""
        return REMEDIES[self.cause]


@dataclasses.dataclass(frozen=True)
class Collective:
    """One exchange between devices.

    Attributes:
        kind: XLA's name for it, such as `"all-to-all"` or `"all-reduce"`.
        bytes: What comes into one device each time that it runs, counting that device's own part.
        in_loop: Whether it is in a loop, and so may run any number of times.
    """

    kind: str
    bytes: int
    in_loop: bool


@dataclasses.dataclass(frozen=True)
class Report:
    """What a compiled function costs on each device. Print it to read it.

    Attributes:
        findings: Each operation that costs a whole table.
        tables: The arguments that were taken for large tables, or for their optimizer state.
        scratch_bytes: The memory that a call needs besides its arguments and results.
        collectives: Each exchange between devices, in every branch of the program.
    """

    findings: tuple[Finding, ...]
    tables: tuple[str, ...]
    scratch_bytes: int
    collectives: tuple[Collective, ...]

    @property
    def ok(self) -> bool:
        """Whether nothing costs a whole table."""
        return not self.findings

    def __repr__(self) -> str:
        if self.findings:
            verdict = f"Each call costs a whole table.\n{describe(self.findings)}"
        elif self.tables:
            verdict = f"No large table is copied or passed over ({len(self.tables)} checked)."
        else:
            verdict = "No argument is a large table of which only some rows are used."
        figures = f"Scratch memory: {_spelled(self.scratch_bytes)}."
        if self.collectives:
            received = _spelled(sum(x.bytes for x in self.collectives))
            figures += f" Collectives: {len(self.collectives)}, bringing {received} to each device."
        return f"{verdict}\n{figures}"


def describe(findings: Iterable[Finding]) -> str:
    """Each cause with its remedy, and under it the tables that it concerns."""
    groups: dict[str, dict[tuple[str, str], list[Finding]]] = {}
    for finding in findings:
        by_table = groups.setdefault(finding.cause, collections.defaultdict(list))
        by_table[finding.table, finding.kind].append(finding)
    lines = []
    for cause, by_table in groups.items():
        lines += textwrap.wrap(f"Likely cause: {cause}. {REMEDIES[cause]}", 96)
        for (table, kind), same in by_table.items():
            count = f"{len(same)} {_PLURALS[kind] if same[1:] else kind}"
            places = ", ".join(dict.fromkeys(x.operation.rpartition("/")[2] for x in same))
            lines.append(f"  {table}: {count}, {_spelled(sum(x.bytes for x in same))} ({places})")
    return "\n".join(lines)


def _spelled(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 100_000 else f"{count / 1e3:.1f} kB"
