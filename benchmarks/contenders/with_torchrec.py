"""TorchRec's managed collisions in front of an embedding table, on the CPU."""

import time
from typing import Any

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables
from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule
from torchrec.sparse.jagged_tensor import JaggedTensor

from benchmarks.raw_ids.streams import RawStream

_EVICTION_INTERVAL = 1  # A key gets its row in the batch that brings it, as in jaxkv.


class ManagedLoop:
    """Row-wise Adagrad is FBGEMM's. That has no Adam for the CPU, so this is `SparseAdam`."""

    def load(self, workload: dict[str, Any], stream: str, rule: str, kind: str) -> None:
        (rows,), width, size = workload["rows"], workload["width"], workload["ids_per_table"]
        self._stream, self._offsets = RawStream(rows, size, stream), torch.arange(size + 1)
        self._map = MCHManagedCollisionModule(
            rows, torch.device("cpu"), LRU_EvictionPolicy(), _EVICTION_INTERVAL
        )
        for ids in self._stream.commonest():
            self._rows_of(ids)
        if rule == "adam":
            self._table = torch.nn.EmbeddingBag(
                rows, width, mode="sum", sparse=True, include_last_offset=True
            )
            self._optimizer = torch.optim.SparseAdam(self._table.parameters())
        else:
            spec = rows, width, tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU
            rowwise = tables.OptimType.EXACT_ROWWISE_ADAGRAD
            self._table = tables.SplitTableBatchedEmbeddingBagsCodegen([spec], optimizer=rowwise)
            self._optimizer = None
        self.run(2)

    def run(self, steps: int) -> float:
        """Takes steps, and returns the seconds they took."""
        batches = self._stream.take(steps)
        start = time.perf_counter()
        for ids in batches:
            (0.5 * ((self._table(self._rows_of(ids), self._offsets) - 1) ** 2).sum()).backward()
            if self._optimizer:
                self._optimizer.step()
                self._optimizer.zero_grad()
        return time.perf_counter() - start

    def _rows_of(self, ids: Any) -> torch.Tensor:
        given = JaggedTensor(torch.from_numpy(ids), lengths=torch.ones(len(ids), dtype=torch.int64))
        return self._map({"ids": given})["ids"].values()
