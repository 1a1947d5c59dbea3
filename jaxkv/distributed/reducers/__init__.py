"""Summing gradients over lists, devices, workers or a custom store, with compression."""

from ._compression import Compression
from ._custom_store import CustomStoreReducer
from ._host_rows import HostRows
from ._mesh import MeshReducer
from ._message import Message, as_gradient, as_message
from ._reducer import AxisReducer, LocalReducer, Parts, Reducer, Stacked, StepReducer
from ._residuals import SavedResidual
from ._sums import allreduce, replicated_axes
from ._transfer import moved, outgoing, place_of, receive, rows_at, send, sharding_of
from ._workers import WorkerReducer
