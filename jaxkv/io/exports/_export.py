"""Exporting a model: checking what is asked for, and having all workers write it together."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxkv.core import PathLike, PyTree, check_choice, holds
from jaxkv.distributed import Alone, ProcessGroup
from jaxkv.distributed.streams import Portable
from jaxkv.io.checkpoint import group_of
from jaxkv.io.model_file import KINDS, Place, place_of, places_of, relative, written
from jaxkv.io.serving import ExportedModel, Snapshot, snapshot_of, traced_back
from jaxkv.keys import Vocabularies, Vocabulary
from jaxkv.optim.catch_up import current

from ._sources import Model, Sources, live_layouts, live_sources, loaded_sources
from ._tables import tables_to_quantize
from ._writers import write_delta, write_whole

Since = PathLike | Sequence[PathLike] | ExportedModel | None


def export(
    path: PathLike,
    params: PyTree,
    quantize: str | None = None,
    *,
    since: Since = None,
    tables: PyTree = None,
    vocabularies: Mapping[Any, Vocabulary] | None = None,
    opt_state: PyTree = None,
    model_state: PyTree = None,
) -> None:
    """Writes a model to one safetensors file, for `load`. For a trainer, use `Trainer.export`.

    A file already at `path` is replaced atomically, and keeps its permissions. Workers that hold
    an array together all make this call, and rank 0 writes.

    Args:
        path: The file, or an `s3://` or `gs://` URL. If it is a directory, the file is
            `model.safetensors` in it.
        params: Any pytree of arrays. Or a loaded model, which is written as it is stored, with its
            deltas folded in. Later deltas follow that file too.
        quantize: How tables are stored: None for their own bits, `"float16"`, or `"int8"` or
            `"int4"` with a scale and an offset for each row. All other arrays keep their bits, as
            do tables that would get no smaller.
        since: Makes the file a delta, for `ExportedModel.updated`, which holds only what differs
            from this earlier export, delta or loaded model. A delta finds those before it by their
            names. If they have moved, pass a list: the export, and then each delta.
        tables: A pytree prefix of booleans that picks the tables. By default they are the arrays
            that have a vocabulary's rows, and those with more than 8 times as many rows as columns
            and at least 1,000 rows, or 10,000 if other tables are known. A delta has the tables of
            what it follows.
        vocabularies: A `Vocabulary` for each column of raw ids, as a `Trainer` takes them. In the
            tables that it names, the rows that no id owns are left out. If they differ from each
            other, they read as zeros.
        opt_state: Needed with `sparse_mode="catch_up"`, to bring all rows up to date. It is not
            written.
        model_state: Further arrays, such as running statistics, which are never quantized.

    Raises:
        ValueError: A table holds a number that cannot be quantized, or `since` has other arrays or
            another `quantize`. Nothing is written.
    """
    if isinstance(params, ExportedModel):
        others = [x for x in (tables, vocabularies, opt_state, model_state) if x is not None]
        if others or quantize not in (None, *params.quantized.values()):
            raise ValueError(
                "A loaded model is exported as it is stored, so it takes no option but `since`. To "
                "quantize it in another way, export from the trainer."
            )
        place = place_of(path)
        _write(place, Alone(), loaded_sources(snapshot_of(params)), _base_of(since, place))
        return
    if holds(params, Portable):
        raise TypeError(
            "export takes parameters, but got a trainer's state, a store or a vocabulary. Call "
            "`trainer.export(path, state)`, pull the store's values, or pass `vocabularies=`."
        )
    group = group_of((params, vocabularies and [*vocabularies.values()]), restores=False)
    params = params if opt_state is None else current(params, opt_state)
    own = Vocabularies.checked(vocabularies) if vocabularies else None
    export_together(path, group, Model(params, own, model_state), quantize, tables, since)


def export_together(
    path: PathLike,
    group: ProcessGroup,
    model: Model,
    quantize: str | None,
    tables: PyTree,
    since: Since,
) -> None:
    """Writes an export or a delta. All workers of `group` call this, and rank 0 writes."""
    if quantize is not None:
        check_choice("quantize", quantize, KINDS)
    place, base, keyed = place_of(path), None, model.keyed_names()
    known = {*model.sparse, *keyed}
    sizes = [vocabulary.num_rows for vocabulary in (model.vocabularies or {}).values()]

    def choose_tables() -> dict[str, str | None]:
        nonlocal base
        base = _base_of(since, place)
        earlier = base.kinds() if base else {}
        if quantize in earlier.values() and tables is None:
            return dict(earlier)  # Later steps may have shown more.
        chosen = tables_to_quantize(model.params, quantize, tables, known, sizes)
        return dict.fromkeys(chosen, quantize)

    asked = {"quantize": str(quantize), "since": "none" if since is None else "given"}
    layouts = live_layouts(model, _on_rank_0(group, choose_tables, asked))
    types = {root + name: x for root, own in layouts.items() for name, x in own.items()}
    group.rendezvous("export", {name: f"{x.dtype}{list(x.shape)}" for name, x in types.items()})
    _write(place, group, live_sources(model, layouts, keyed), base)


def _on_rank_0(group: ProcessGroup, task: Callable[[], Any], asked: Mapping[str, str]) -> Any:
    return group.together("export", str if group.rank else task, asked)[0]


def _base_of(since: Since, place: Place) -> Snapshot | None:
    if since is None:
        return None
    if isinstance(since, ExportedModel):
        base = snapshot_of(since)
    elif places := places_of(since, "`since`"):
        base = traced_back(places)
    else:
        raise ValueError("`since` is an empty list. For a whole export, pass None.")
    if place in base.places:
        raise ValueError(
            f"A delta cannot replace {place}, which it follows and needs. Give it another path."
        )
    return base


def _write(place: Place, group: ProcessGroup, sources: Sources, base: Snapshot | None) -> None:
    reads = ((source, *chunk) for source in sources.arrays for chunk in source.read())

    def write() -> None:
        try:
            if group.rank:
                return
            with written(place) as path:
                if base is None:
                    write_whole(path, sources, reads)
                else:
                    _check_alike(sources, base)
                    write_delta(path, sources, reads, base, relative(base.places[-1], place))
        finally:
            if group.size > 1:  # Every worker's rows are needed, and are given, to the end.
                collections.deque(reads, maxlen=0)

    group.together("export", write)


def _check_alike(sources: Sources, base: Snapshot) -> None:
    """Refuses a delta between models that differ in more than their rows and keys."""

    def summary(layouts: Mapping[str, Any], listed: Sequence[Any]) -> dict[str, str]:
        stored = {
            name: f"{x.key or x.dtype}{list(x.shape)} with quantize={x.kind!r}"
            for name, x in layouts.items()
        }
        return stored | {
            f"vocabulary {number}": f"that of {x['columns']} with {x['num_rows']:,} rows"
            for number, x in enumerate(listed)
        }

    layouts = {root + k: x.layout for root, own in base.trees.items() for k, x in own.items()}
    old = summary(layouts, base.description["vocabularies"])
    layouts = {source.root + source.name: source.layout for source in sources.arrays}
    new = summary(layouts, sources.description["vocabularies"])
    if problems := [
        f"{name} was {old.get(name, 'absent')}, and is {new.get(name, 'absent')}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]:
        raise ValueError(
            f"A delta cannot follow {base.places[-1]}: {'; '.join(problems[:8])}. Use the same "
            "model and `quantize` as then, or write a whole export."
        )
