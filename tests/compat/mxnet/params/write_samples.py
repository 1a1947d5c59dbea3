"""Writes the sample files here. Run it with `mxnet==1.9.1` and `numpy==1.23.5`."""

from pathlib import Path

import mxnet as mx
import numpy as np

HERE = Path(__file__).parent
GRID = np.arange(6).reshape(2, 3)


def save(name, arrays):
    mx.nd.save(str(HERE / f"{name}.params"), arrays)


dtypes = ["float32", "float64", "float16", "uint8", "int32", "int8", "int64"]
dense = {dtype: mx.nd.array(GRID, dtype=dtype) for dtype in dtypes}
dense["bfloat16"] = mx.nd.amp_cast(dense["float32"], dtype=np.dtype([("bfloat16", np.uint16)]))
save("dense", dense)

save("unnamed", [mx.nd.array([1.5, -2], ctx=mx.cpu(1)), mx.nd.empty((0, 3))])

table = mx.nd.sparse.row_sparse_array((GRID, [1, 4]), shape=(5, 3), dtype="float32")
empty = mx.nd.sparse.zeros("row_sparse", (5, 3))
save("row_sparse", {"arg:table": table, "aux:größe": mx.nd.array([7]), "empty": empty})

save("old_style_scalar", {"scale": mx.nd.array(2.5)})  # MXNet cannot read this one back.

save("csr", {"matrix": mx.nd.array(GRID).tostype("csr")})

net = mx.gluon.nn.Sequential()
net.add(mx.gluon.nn.Embedding(2, 3), mx.gluon.nn.Dense(2, in_units=3))
net.initialize()
net[0].weight.set_data(GRID)
net[1].weight.set_data(GRID - 2)
net[1].bias.set_data(np.array([1, -1]))
net.save_parameters(str(HERE / "gluon.params"))

with mx.np_shape():
    arrays = [mx.np.array(2.5), mx.np.zeros((0, 3)), mx.np.array([1, 0], dtype="bool")]
    save("numpy_shapes", [array.as_nd_ndarray() for array in arrays])
