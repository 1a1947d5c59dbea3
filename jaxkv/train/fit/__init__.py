"""The training loop: its history, its callbacks, and going on after the process has ended."""

from ._callbacks import Callback, EarlyStopping
from ._loop import Options, Run, fit
from ._requests import Requests
