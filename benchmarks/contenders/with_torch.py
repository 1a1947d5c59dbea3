"""PyTorch's sparse embeddings."""

import functools

import numpy as np
import torch
from torch.nn import functional

from benchmarks.contenders.base import ADAGRAD_EPSILON, Contender, Step, learning_rate
from benchmarks.workloads import Problem

_OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": functools.partial(torch.optim.Adagrad, eps=ADAGRAD_EPSILON),
    "adam": torch.optim.SparseAdam,
}


class _TorchStep(Step):
    def __init__(self, problem: Problem, rule: str) -> None:
        self._tables = [torch.tensor(t, requires_grad=True) for t in problem.initial_tables()]
        ids, self._look_up = torch.tensor(problem.ids, dtype=torch.int64), functional.embedding
        if problem.bag_size > 1:
            ids = ids.unflatten(-1, (-1, problem.bag_size))
            self._look_up = functools.partial(functional.embedding_bag, mode="sum")
        self._ids = [batch.unbind() for batch in ids]
        self._targets = torch.tensor(problem.targets).unbind()
        self._optimizer = _OPTIMIZERS[rule](self._tables, lr=learning_rate(problem, rule))

    def __call__(self, batch: int) -> None:
        self._optimizer.zero_grad()
        outputs = [
            self._look_up(ids, table, sparse=True)
            for ids, table in zip(self._ids[batch], self._tables, strict=True)
        ]
        # The loss's derivative is given by hand, which spares PyTorch its operations.
        errors = [out.detach() - goal for out, goal in zip(outputs, self._targets, strict=True)]
        torch.autograd.backward(outputs, errors)
        self._optimizer.step()

    def tables(self) -> list[np.ndarray]:
        return [table.detach().numpy() for table in self._tables]


class Torch(Contender):
    """`embedding(sparse=True)` with the optimizers that accept its gradient."""

    def versions(self) -> str:
        return f"torch {torch.__version__}"

    def build(self, problem: Problem, rule: str, threads: int) -> Step:
        torch.set_num_threads(threads)
        torch.sparse.check_sparse_tensor_invariants.disable()
        return _TorchStep(problem, rule)
