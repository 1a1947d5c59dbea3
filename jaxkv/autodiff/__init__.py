"""Finding the lookups in a traced function, and differentiating them by rows.

1. `autodiff/_trace` turns the loss into a jaxpr of the differentiated leaves.
2. `tracing/_liveness` marks what a gradient can flow back to. Anything unknown counts as live.
3. `_plan` follows each table through casts and control flow, and sorts its uses into row reads and
   all else.
4. `_rewriting` has `core/rowwise` move lookups ahead of row-wise work, and keeps the new program
   for the leaves that gain by it. `_decisions` makes a leaf sparse if only row reads then carry a
   gradient.
5. `_interpreter` runs the jaxpr with a zero added to each lookup's result. JAX differentiates with
   respect to those zeros, which gives the rows' gradients. Where `_bags` finds that rows are only
   summed, the zero is added to their sum. `_waves` lets lookups share one call or one exchange.

A `TableView` can stand for an array in all of this. That is how rows that are sharded, on servers
or waiting to catch up serve an unchanged loss. `autodiff/views` does any other work on a sharded
table where its rows are stored.
"""

from ._decisions import Decision, SparseOption
from ._explain import explain
from ._grad import grad, value_and_grad, without_value, worded_value_and_grad
from ._interpreter import call_on_views
from ._lost_changes import refusing_lost_changes
from ._trace import checked_positions, differentiable, loss_and_aux
