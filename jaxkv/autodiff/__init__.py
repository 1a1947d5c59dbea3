"""Finding the lookups in a traced function, and differentiating them by rows."""

from jaxkv.autodiff._evaluate import call_on_views
from jaxkv.autodiff._explain import explain
from jaxkv.autodiff._grad import grad, value_and_grad, without_value
from jaxkv.autodiff._lost_changes import warning_of_lost_changes
from jaxkv.autodiff._trace import checked_positions, differentiable, loss_and_aux
