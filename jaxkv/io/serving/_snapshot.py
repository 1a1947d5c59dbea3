"""What an export holds, with any deltas that follow it."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from jaxkv.io.model_file import ROOTS, MappedFile, Place, discard, opened, resolved

from ._keys import StoredVocabulary
from ._stored import StoredArray


class Snapshot:
    """A model's arrays and vocabularies at one time. It never changes: a delta gives another.

    Attributes:
        file: The whole export that it starts from.
        description: That of the last file.
        trees: For each of `ROOTS`, the arrays by name.
        id: A digest of the contents. It is the same whether they came by deltas or whole.
        origin: The `id` of the export that began its line of deltas.
        places: Where its files were.
        ids: The `id` after each of them.
    """

    def __init__(self, file: MappedFile) -> None:
        self.file, place = file, file.place
        self.description = described = file.description
        if file.is_delta:
            raise ValueError(
                f"{place} is a delta, which holds only changes. Load the export that it follows, "
                "and pass the deltas to that model's `updated`."
            )
        self.trees = {
            root: {name: StoredArray(file, x) for name, x in described[root]["arrays"].items()}
            for root in ROOTS
        }
        self.vocabularies = [StoredVocabulary(file, x) for x in described["vocabularies"]]
        self.id = described.get("id", file.fingerprint)
        self.origin = described.get("origin", self.id)
        self.places: tuple[Place, ...] = (place,)
        self.ids = frozenset([self.id])
        self._tokens: frozenset[str] = frozenset()

    def kinds(self) -> dict[str, str]:
        """How each quantized parameter is stored."""
        return {name: x.layout.kind for name, x in self.trees["params"].items() if x.layout.kind}

    @property
    def is_traced(self) -> bool:
        """Whether a trainer's steps have shown which parameters are `keyed`."""
        described = self.description
        is_oldest = all("record" not in x for x in described["vocabularies"])  # From 81e6be5.
        return bool(described.get("is_traced", is_oldest and described["keyed"]))

    def updated(self, deltas: Iterable[MappedFile], keeps_copies: bool = False) -> "Snapshot":
        """The snapshot after these deltas, in turn.

        A server reads each once, and so keeps no copy of a download. A trainer reads them daily.
        """
        for delta in deltas:
            try:
                self = self._after(delta)
            finally:
                if delta.is_delta and not keeps_copies:
                    discard(delta)
        return self

    def _after(self, delta: MappedFile) -> "Snapshot":
        self._check_follows(delta.place, described := delta.description)
        delta.verify()
        new = copy.copy(self)
        new.trees = {
            root: {k: x.updated(delta, described[root]["arrays"][k]) for k, x in arrays.items()}
            for root, arrays in self.trees.items()
        }
        pairs = zip(self.vocabularies, described["vocabularies"], strict=True)
        new.vocabularies = [own.updated(delta, fields) for own, fields in pairs]
        new.description, new.id, new.origin = described, described["id"], described["origin"]
        new.places, new.ids = (*self.places, delta.place), self.ids | {new.id}
        new._tokens = self._tokens | {described["delta"]["token"]}
        return new

    def _check_follows(self, place: Place, described: dict[str, Any]) -> None:
        if (delta := described.get("delta")) is None:
            raise ValueError(f"{place} is a whole export, not a delta. Open it with `jaxkv.load`.")
        is_next, last = delta["follows"] == self.id, self.places[-1]
        named = delta["base"] and resolved(place, delta["base"])
        if named == last and not is_next and delta["token"] not in self._tokens:
            raise ValueError(
                f"The delta at {place} is for another model than {last}: it follows another file "
                "of that name. One of them has been replaced. Load or write a whole export."
            )
        if delta["token"] in self._tokens or (described["id"] in self.ids and not is_next):
            raise ValueError(
                f"The delta at {place} is repeated: the model of {last} has had it already. Pass "
                "each delta once."
            )
        if is_next:
            return
        base = f" It was written after {named}." if named else ""
        if described["origin"] == self.origin:
            raise ValueError(
                f"The delta at {place} is out of order: it does not follow {last}.{base} Pass "
                "every delta in the order of writing, or load a newer whole export."
            )
        raise ValueError(
            f"The delta at {place} is for another model, or another export, than {last}.{base} "
            "Load the export that it follows, with the deltas between."
        )


def traced_back(places: Sequence[Place]) -> Snapshot:
    """The snapshot of these files. If the first is a delta, what it follows is found by name."""
    file, later = opened(places[0]), map(opened, places[1:])
    if not file.is_delta:
        return Snapshot(file).updated(later, keeps_copies=True)
    line, ids = [], []  # Not the open files, since a long line would use up the descriptors.
    try:
        while file.is_delta:
            line.append(file.place)
            name, follows = (file.description["delta"][x] for x in ("base", "follows"))
            if name is None or (place := resolved(line[-1], name)) in line:
                raise ValueError(f"{line[-1]} does not lead back to an export.")
            ids.append(file.description["id"])
            file = opened(place)
        first = Snapshot(file)
        if first.id in ids and first.id != follows:  # Some deltas have been folded into it.
            line = line[: ids.index(first.id)]
        first = first.updated(map(opened, line[::-1]), keeps_copies=True)
    except (FileNotFoundError, ValueError) as error:
        raise type(error)(
            f"Could not read the files that {places[0]} follows. {error} If they have moved, give "
            "`since` a list: the export, and then each of its deltas."
        ) from error
    return first.updated(later, keeps_copies=True)
