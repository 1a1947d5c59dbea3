"""What each worker of the hosts benchmark pushes. Both libraries' interpreters run this."""

import numpy as np

WIDTH = 64
LEARNING_RATE = 0.5
NUM_BATCHES = 16


def batches(rank: int, table_rows: int, num_ids: int) -> list[np.ndarray]:
    """Distinct ids in order, as MXNet requires."""
    random = np.random.default_rng([rank, num_ids])
    return [np.sort(random.choice(table_rows, num_ids, replace=False)) for _ in range(NUM_BATCHES)]


def gradient(rank: int, rows: int) -> np.ndarray:
    """Small integers, so that every order of adding gives the same sum."""
    return np.random.default_rng(rank).integers(1, 4, (rows, WIDTH)).astype(np.float32)
