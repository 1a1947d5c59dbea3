"""Finding the lookups in a traced function, and differentiating them by rows."""

from ._explain import explain
from ._grad import grad, value_and_grad, without_value
from ._interpreter import call_on_views
from ._lost_changes import warning_of_lost_changes
from ._trace import checked_positions, differentiable, loss_and_aux
