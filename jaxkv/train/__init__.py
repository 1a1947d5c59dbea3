"""The `Trainer`: the same training program on one device, many devices or many hosts.

A step passes through these in turn:

- `_runner` checks the state, and leads it through all that follows.
- `_workers` puts the batch on the devices, and keeps synchronous workers together.
- `_inspection` traces the loss once for each kind of batch, to check its ids and find its tables.
- `_adoption` takes over a state that was restored, copied or made by another trainer.
- `_planner` makes the first state, and lays its table out once the gradients are known.
- `step/` holds the compiled programs.
"""

from ._trainer import Trainer
from .fit import Callback, EarlyStopping
from .state import TrainState
