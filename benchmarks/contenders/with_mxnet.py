"""MXNet's row-sparse gradients and lazy updates."""

import functools

import mxnet as mx
import numpy as np

from benchmarks.contenders.base import ADAGRAD_EPSILON, Contender, Step, learning_rate
from benchmarks.workloads import Problem

_OPTIMIZERS = {
    "sgd": mx.optimizer.SGD,
    "adagrad": functools.partial(mx.optimizer.AdaGrad, eps=ADAGRAD_EPSILON),
    "rowwise_adagrad": functools.partial(mx.optimizer.contrib.GroupAdaGrad, eps=ADAGRAD_EPSILON),
    "adam": mx.optimizer.Adam,
}


class _MxnetStep(Step):
    def __init__(self, problem: Problem, rule: str) -> None:
        self._table = mx.nd.array(problem.initial_tables()[0])
        self._table.attach_grad(stype="row_sparse")
        self._shape = self._table.shape
        self._ids = [mx.nd.array(batch[0], dtype="int32") for batch in problem.ids]
        self._target = mx.nd.array(problem.targets[0])
        self._optimizer = _OPTIMIZERS[rule](learning_rate=learning_rate(problem, rule))
        self._state = self._optimizer.create_state(0, self._table)

    def __call__(self, batch: int) -> None:
        with mx.autograd.record():
            output = mx.nd.Embedding(self._ids[batch], self._table, *self._shape, sparse_grad=True)
        output.backward(output - self._target)
        self._optimizer.update(0, self._table, self._table.grad, self._state)

    def tables(self) -> list[np.ndarray]:
        return [self._table.asnumpy()]

    def wait(self) -> None:
        mx.nd.waitall()


class Mxnet(Contender):
    """`Embedding(sparse_grad=True)` on one table, which saves its cost per operation."""

    def versions(self) -> str:
        return f"mxnet {mx.__version__}, numpy {np.__version__}"

    def build(self, problem: Problem, rule: str) -> Step:
        return _MxnetStep(problem.concatenated(), rule)
