"""FBGEMM's table-batched embeddings, which update the weights inside the backward pass."""

from importlib.metadata import version

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from benchmarks.contenders.base import ADAGRAD_EPSILON, Contender, Step, learning_rate
from benchmarks.workloads import Problem

_OPTIMIZERS = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}


class _FbgemmStep(Step):
    def __init__(self, problem: Problem, rule: str) -> None:
        num_tables, bags, self._width = problem.targets.shape
        # FBGEMM takes only multiples of 4, so other widths get columns that stay zero.
        width, rate = self._width + -self._width % 4, learning_rate(problem, rule)
        rate *= (self._width / width) ** 0.5 if rule == "rowwise_adagrad" else 1  # They count in h.
        self._embeddings = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [
                (int(rows), width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
                for rows in problem.rows
            ],
            optimizer=_OPTIMIZERS[rule],
            learning_rate=rate,
            eps=ADAGRAD_EPSILON,
            bounds_check_mode=tbe.BoundsCheckMode.NONE,
            stochastic_rounding=False,
        )
        for table in self._embeddings.split_embedding_weights():
            table.zero_()
        for table, initial in zip(self.tables(), problem.initial_tables(), strict=True):
            table[:] = initial
        self._ids = torch.tensor(problem.ids, dtype=torch.int64).flatten(1).unbind()
        self._bag_starts = torch.arange(num_tables * bags + 1) * problem.bag_size
        targets = np.pad(problem.targets, [(0, 0), (0, 0), (0, width - self._width)])
        self._targets = torch.tensor(np.concatenate(targets, axis=1))

    def __call__(self, batch: int) -> None:
        output = self._embeddings(self._ids[batch], self._bag_starts)
        output.backward(output.detach() - self._targets)

    def tables(self) -> list[np.ndarray]:
        return [x.numpy()[:, : self._width] for x in self._embeddings.split_embedding_weights()]


class Fbgemm(Contender):
    """All tables in one operation, without bounds checks."""

    def versions(self) -> str:
        return f"fbgemm-gpu-cpu {version('fbgemm-gpu-cpu')}, torch {torch.__version__}"

    def build(self, problem: Problem, rule: str, threads: int) -> Step:
        torch.set_num_threads(threads)
        return _FbgemmStep(problem, rule)
