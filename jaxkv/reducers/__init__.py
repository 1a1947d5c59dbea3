"""Summing gradients over lists, devices, workers or a custom store, with compression."""

from jaxkv.reducers._compression import Compression
from jaxkv.reducers._custom_store import CustomStoreReducer, refuse_coupling
from jaxkv.reducers._host_rows import HostRows
from jaxkv.reducers._mesh import MeshReducer
from jaxkv.reducers._message import Message, as_gradient, as_message
from jaxkv.reducers._parts import Parts, Stacked, StepReducer
from jaxkv.reducers._reducer import AxisReducer, LocalReducer, Reducer
from jaxkv.reducers._residuals import SavedResidual
from jaxkv.reducers._sums import Value, allreduce
from jaxkv.reducers._transfer import moved, outgoing, place_of, receive, rows_at, send, sharding_of
from jaxkv.reducers._workers import WorkerReducer
