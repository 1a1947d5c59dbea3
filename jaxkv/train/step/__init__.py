"""The compiled work of a step: differentiate the loss, reduce the gradients, and apply them."""

from ._objective import Objective, without_trivial
from ._placement import abstract_batch, batch_signature, join_parts, place_batch
from ._program import CachedProgram
from ._step import Stepped, TrainingStep
