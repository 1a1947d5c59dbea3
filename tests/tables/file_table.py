"""A table that jaxkv does not have: its arrays are files, and a pull reads only its rows."""

import jax
import numpy as np

from jaxkv.core import by_name, types_of
from jaxkv.optim.catch_up import lags
from jaxkv.tables import WHOLE, ExternalTable, LocalTable, Policy


class FileTable(ExternalTable):
    def __init__(self, directory, optimizer, params):
        self.policy, self.types, self.pulls = Policy(optimizer), types_of(params), []
        self._directory = directory
        self.with_arrays(params, optimizer.init(params))

    def start_pull(self, wanted, step=None):
        self.pulls.append(wanted)
        params, opt_state = self._mapped()
        if lags(opt_state):
            params = self._loaded().weights()
        arrays = by_name(params)
        rows = {k: np.array(arrays[k][... if ids is WHOLE else ids]) for k, ids in wanted.items()}
        return lambda: rows

    def send(self, messages, step=None):
        self._write(*_push(self._loaded(), dict(messages)).arrays())

    def reset(self, name, ids, rows):
        return self.with_arrays(*self._loaded().reset(name, ids, rows).arrays())

    def arrays(self):
        return jax.tree.map(np.array, self._mapped())

    def with_arrays(self, params, opt_state):
        self.forget_prefetch()
        self._write(params, opt_state)
        return self

    def _write(self, *trees):
        self._types = types_of(trees)
        for index, leaf in enumerate(jax.tree.leaves(trees)):
            np.save(self._directory / f"{index}.npy", leaf)

    def _mapped(self):
        types, structure = jax.tree.flatten(self._types)
        paths = (self._directory / f"{index}.npy" for index in range(len(types)))
        arrays = (np.load(path, "r").view(x.dtype) for path, x in zip(paths, types, strict=True))
        return structure.unflatten(arrays)

    def _loaded(self):
        return LocalTable(*jax.tree.map(jax.numpy.array, self._mapped()), self.policy)


_push = jax.jit(LocalTable.push)
