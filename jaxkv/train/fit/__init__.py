"""The training loop: its history, its callbacks, and going on after the process has ended."""

from ._callbacks import Callback
from ._early_stopping import EarlyStopping
from ._loop import fit
from ._options import FitOptions
from ._requests import Requests
from ._tasks import Stepper
