"""What vocabularies learn from a batch and from the loss: their kind of id, and their tables."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

from jaxkv import keys
from jaxkv.core import PyTree
from jaxkv.distributed import ProcessGroup
from jaxkv.keys import Record, Vocabularies, Vocabulary


def with_kinds(vocabularies: Vocabularies, batch: PyTree, workers: ProcessGroup) -> Vocabularies:
    """Records or checks each vocabulary's kind of id, and returns the same object if none is new.

    The workers pool what they see, since one's part of the batch may be all padding.
    """
    columns, records = vocabularies.columns_in(batch), vocabularies.records
    if all(record.kind for record in records):
        # `fit` may have read this batch before the kinds were known.
        for column, number in vocabularies.numbers.items():
            records[number].check_kinds(columns[column].kinds, f"The column {column!r}")
        return vocabularies
    own = [sorted(column.kinds) for column in columns.values()]
    everyones = workers.together("step", lambda: own).values()
    members = list(vocabularies.members)
    for (column, number), *lists in zip(vocabularies.numbers.items(), *everyones, strict=True):
        vocabulary, kinds = members[number], frozenset().union(*lists)
        record, subject = keys.record_of(vocabulary), f"The column {column!r}"
        record.check_kinds(kinds, subject)
        seen = record.having_seen(kinds, subject, functools.partial(keys.is_used, vocabulary))
        members[number] = vocabulary if seen is record else keys.recorded(vocabulary, seen)
    is_same = all(new is old for new, old in zip(members, vocabularies.members, strict=True))
    return vocabularies if is_same else vocabularies.holding(members)


def with_tables(
    name: Any, vocabulary: Vocabulary, tables: Sequence[str], frozen: Collection[str]
) -> Vocabulary:
    """The vocabulary with a record of the tables that were found for it, some of them `frozen`."""
    record, own = keys.record_of(vocabulary), tuple(x for x in tables if x in frozen)
    if own and not record.is_pinned:
        raise ValueError(
            f"{own[0]!r} is read at the rows of the vocabulary {name!r}, but is frozen, and ids "
            "get their rows by chance. Say which id each of its rows is for, with "
            "`Vocabulary.from_keys(ids, evict=None)`."
        )
    if tables:
        keys.check_initializers(f"the vocabulary {name!r}", vocabulary.initializer, tables)
    return keys.recorded(vocabulary, dataclasses.replace(record, tables=tuple(tables), frozen=own))


def unfrozen(record: Record) -> list[str]:
    return [label for label in record.tables if label not in record.frozen]
