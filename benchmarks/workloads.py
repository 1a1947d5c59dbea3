"""The tables, ids and targets that every contender gets. Needs only NumPy, 1.23 or later."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

BATCHES = 128  # Enough that a row has left the caches by the time its batch comes round again.
ZIPF_EXPONENT = 1.05
_DISTINCT_INITIAL_ROWS = 1021
_MOST_WEIGHTS, _MOST_IDS = 64 * 10**6, 2**17  # In a drawn workload. A dozen processes hold it.


@dataclass(frozen=True)
class Problem:
    """Minimise `0.5 * sum((table[ids] - target) ** 2)`, summed over tables.

    Where there are fewer targets than ids, each is for the sum of a bag of consecutive ids' rows.

    Attributes:
        rows: The number of rows of each table.
        ids: Shape (batches, tables, ids).
        targets: Shape (tables, bags, width); the same for every batch.
        initial_rows: Repeated to fill the tables, which is far quicker than drawing every row.
    """

    rows: np.ndarray
    ids: np.ndarray
    targets: np.ndarray
    initial_rows: np.ndarray

    @property
    def bag_size(self) -> int:
        """How many ids share a target."""
        return self.ids.shape[-1] // self.targets.shape[1]

    @property
    def starts(self) -> np.ndarray:
        """Where each table begins when they are laid end to end."""
        return np.cumsum(self.rows) - self.rows

    def initial_tables(self) -> list[np.ndarray]:
        """Returns the float32 weights to start from."""
        shape = (int(self.rows.sum()), self.initial_rows.shape[1])
        return np.split(np.resize(self.initial_rows, shape), self.starts[1:])

    def initial_at(self, rows: np.ndarray) -> np.ndarray:
        """Returns some rows of the initial tables, laid end to end, without building them."""
        return self.initial_rows[rows % len(self.initial_rows)]

    def concatenated(self) -> "Problem":
        """Returns the same problem with the tables laid end to end, as one."""
        return replace(
            self,
            rows=self.rows.sum(keepdims=True),
            ids=(self.ids + self.starts[None, :, None]).reshape(len(self.ids), 1, -1),
            targets=self.targets.reshape(1, -1, self.targets.shape[-1]),
        )

    def save(self, path: Path) -> None:
        """Writes a file for the workers, whose NumPy versions need not draw the same numbers."""
        np.savez(path, **vars(self))

    @classmethod
    def load(cls, path: str) -> "Problem":
        """Reads what `save` wrote."""
        with np.load(path) as arrays:
            return cls(**arrays)


@dataclass(frozen=True)
class Workload:
    """The sizes of a problem, and how its ids are distributed."""

    rows: tuple[int, ...]
    width: int
    ids_per_table: int
    zipf: bool
    bag_size: int = 1

    def __str__(self) -> str:
        ids = f"{self.ids_per_table} {f'Zipf({ZIPF_EXPONENT})' if self.zipf else 'uniform'} ids"
        ids += f" in bags of {self.bag_size}" if self.bag_size > 1 else ""
        if len(self.rows) == 1:
            return f"{self.rows[0]:,} x {self.width}, {ids}"
        return (
            f"{len(self.rows)} tables of width {self.width}, "
            f"from {self.rows[0]:,} to {self.rows[-1]:,} rows, {ids} each"
        )

    def tiny(self) -> "Workload":
        """Returns a miniature that runs the same code, and whose times mean nothing."""
        first_and_last = sorted({self.rows[0], self.rows[-1]})
        rows = tuple(max(10, count // 1000) for count in first_and_last)
        return replace(self, rows=rows, ids_per_table=32 * self.bag_size)

    def draw(self) -> Problem:
        """Returns the problem, the same on every call."""
        rng = np.random.default_rng(0)
        ids = np.stack([self._draw_ids(rng, count) for count in self.rows], axis=1)
        # Targets lie well clear of the weights. At a gradient near zero, rounding and the place
        # of epsilon would decide an adaptive rule's step, and correct contenders would disagree.
        bags = self.ids_per_table // self.bag_size
        targets = self.bag_size * rng.uniform(1, 2, (len(self.rows), bags, self.width))
        initial_rows = rng.uniform(-0.5, 0.5, (_DISTINCT_INITIAL_ROWS, self.width))
        return Problem(
            np.array(self.rows),
            ids.astype(np.int32),
            targets.astype(np.float32),
            initial_rows.astype(np.float32),
        )

    def _draw_ids(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        shape = (BATCHES, self.ids_per_table)
        if not self.zipf:
            return rng.integers(rows, size=shape)
        weights = np.arange(1, rows + 1) ** -ZIPF_EXPONENT
        # Popular rows are scattered over the table, as hashed ids are.
        return rng.choice(rng.permutation(rows), size=shape, p=weights / weights.sum())


WORKLOADS = {
    "a": Workload((10**6,), 64, 4096, zipf=False),
    "b": Workload((10**6,), 64, 4096, zipf=True),
    "c": Workload(tuple(round(n) for n in np.geomspace(10, 10**6, 26)), 16, 2048, zipf=True),
    "d": Workload((10**6,), 64, 1024 * 20, zipf=False, bag_size=20),
}


def drawn_workloads(seed: int, count: int) -> dict[str, Workload]:
    """Shapes that nobody has tuned for. Every size is uniform in its logarithm."""
    rng = np.random.default_rng(seed)

    def between(least: int, most: int) -> int:
        return round(float(np.exp(rng.uniform(np.log(least), np.log(most)))))

    workloads: dict[str, Workload] = {}
    while len(workloads) < count:
        width, num_ids, zipf = between(8, 256), between(128, 65_536), bool(rng.integers(2))
        bag_size = between(2, 50) if rng.integers(2) else 1
        num_tables = between(2, 60) if rng.integers(2) else 1
        most_rows = _MOST_WEIGHTS // (width * num_tables)
        rows = tuple(sorted(between(most_rows // 100, most_rows) for _ in range(num_tables)))
        if num_ids * num_tables <= _MOST_IDS:
            workload = Workload(rows, width, num_ids + -num_ids % bag_size, zipf, bag_size)
            workloads[f"{seed}.{len(workloads)}"] = workload
    return workloads
