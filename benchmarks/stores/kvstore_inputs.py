"""What each device pushes and pulls in the store benchmark. Needs only NumPy."""

import numpy as np

from benchmarks.workloads import Problem


def dense_gradient(problem: Problem) -> np.ndarray:
    """The gradient of the whole table that every device pushes."""
    return np.resize(problem.targets[0], (problem.rows[0], problem.targets.shape[-1]))


def device_ids(problem: Problem, count: int) -> list[list[np.ndarray]]:
    """For each batch, each device's share of the ids: sorted and distinct, as MXNet needs."""
    return [[np.unique(share) for share in np.split(ids[0], count)] for ids in problem.ids]
