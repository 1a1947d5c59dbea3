"""Refusing a template that does not fit a checkpoint."""

import re
from collections.abc import Collection, Mapping

from jaxkv.distributed.streams import SavedLeaf
from jaxkv.io.storage import ArrayEntry, CheckpointReader, Location

from ._growth import WHICH_TO_USE, Growth
from ._leaves import dtype_difference
from ._marks import marks_in

_MOST_PROBLEMS_LISTED = 30
# The names under which a checkpoint has a table's `Lag`, for templates that leave it out.
_LAG = re.compile(r"(?P<lag>.*\.backlogs\['[^']*'\]\.lags(?P<table>.*))\.at_most", re.DOTALL)
_SOME_LEAVES = (
    "To restore only some leaves, pass partial=True and name no others, as in "
    "`like={'params': params}` for a trainer's weights."
)


def check_template(
    path: Location,
    entries: Mapping[str, ArrayEntry],
    leaves: Mapping[str, SavedLeaf],
    growths: Mapping[str, Growth],
    others: Collection[str] | None,
) -> None:
    """Raises one error that lists every difference between a checkpoint and a template.

    `others` is None unless the template is partial. Then it names the leaves that hold no data.
    """
    is_partial = others is not None
    unused = [name for name, entry in entries.items() if name not in leaves and not entry.optional]
    found = (
        {} if is_partial else dict.fromkeys(unused, "in the checkpoint, but not in the template")
    )
    for name, leaf in leaves.items():
        if name not in entries:
            if not leaf.optional:
                found[name] = "in the template, but not in the checkpoint"
        elif problem := _difference(entries[name], leaf, growths.get(name)):
            found[name] = problem
    for name in others or ():
        if any(saved.startswith(name) for saved in unused):
            found[name] = "arrays in the checkpoint, but a function or the like in the template"
    if not found:
        return
    lines = [f"  {name or 'the root'}: {problem}" for name, problem in sorted(found.items())]
    if len(lines) > _MOST_PROBLEMS_LISTED:
        lines[_MOST_PROBLEMS_LISTED:] = [f"  and {len(lines) - _MOST_PROBLEMS_LISTED} more"]
    is_undecided = any(growths[name].is_undecided for name in found.keys() & growths.keys())
    advice = (
        f" {WHICH_TO_USE}"
        if is_undecided
        else f" {_SOME_LEAVES}"
        if unused and not is_partial
        else ""
    )
    if is_partial and found.keys() - entries.keys():
        lines.append(f"Its other arrays are named like {unused[-_MOST_PROBLEMS_LISTED:]}.")
    raise ValueError(
        f"The template does not match the checkpoint at {path}. Build `like` the way the saved "
        f"tree was built.{advice}\n" + "\n".join(lines)
    )


def _difference(entry: ArrayEntry, leaf: SavedLeaf, growth: Growth | None) -> str | None:
    """Says why a saved array does not fit a leaf of the template, if it does not."""
    problems, shape = [dtype_difference(entry, leaf)], tuple(leaf.shape)
    if entry.shape != shape and not leaf.any_shape:
        shapes = f"saved with shape {entry.shape}, but the template has {shape}"
        if growth is None:
            problems.append(shapes)
        elif obstacle := growth.obstacle(leaf.is_abstract):
            problems.append(f"{shapes} ({obstacle})")
    return "; ".join(filter(None, problems)) or None


def refuse_tables_without_keys(
    path: Location, reader: CheckpointReader, leaves: Mapping[str, SavedLeaf]
) -> None:
    """Refuses a table without its vocabulary, since its rows would then belong to no id."""
    entries = reader.index.arrays
    for mark, state, table in marks_in(entries):
        if mark in leaves or table not in leaves:
            continue
        owner = reader.stream(mark).to_host().tobytes().decode().strip("\0") or "['vocabularies']"
        if not any(name.startswith(state + owner) for name in leaves):
            raise ValueError(
                f"{table} was saved at {path} as a table of {owner}, without which its rows belong "
                'to no id. Add `"vocabularies": vocabularies` to the template, and give the '
                "restored ones to the new trainer."
            )


def refuse_lagging_weights(
    path: Location, reader: CheckpointReader, leaves: Mapping[str, SavedLeaf]
) -> None:
    """Refuses weights that have yet to catch up, without the optimizer's state that says so."""
    entries = reader.index.arrays
    for match in filter(None, map(_LAG.fullmatch, entries.keys() - leaves.keys())):
        rows = entries[f"{match['lag']}.last_step"].shape
        tables = [
            name
            for name in sorted(leaves.keys() & entries.keys())
            if name.endswith(match["table"]) and entries[name].shape[: len(rows)] == rows
            if "float" in entries[name].dtype and not entries[name].optional
        ]
        if tables and reader.stream(match[0]).to_host().any():
            raise ValueError(
                f'{tables[0]} was saved at {path} by an optimizer with sparse_mode="catch_up", so '
                "its rows are out of date without that optimizer's state. Restore the whole state, "
                "and take the weights from `trainer.params(state)` or `jaxkv.settle`."
            )
