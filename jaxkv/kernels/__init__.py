"""Native row kernels for the CPU, each beside the XLA code that it stands in for.

Each piece of work on rows is given to `kernels.run` twice: as a *reference* in plain JAX, and as
calls to kernels. Both go into one primitive. Its lowering picks one, since only then are the
platform, the devices and an export known. `vmap` and derivatives transform the reference. Code that
reads a traced program traces it under `xla_only`, and so sees no such primitive.

- `_primitive`: The primitive, its transformations, and the choice of a path.
- `_surroundings`: Finds out where a kernel would cost a whole table. It alone reads local variables
  of JAX's lowering, and leaves the work to XLA if they are gone.
- `_expressions`, `_visitor`: Turn a rule's jaxpr into C++ for one row. Numbers such as the rate are
  passed in, so a new value builds nothing.
- `_lookups`, `_visits`, `_calls`: Put a kernel's source and operands together. Like tables share a
  call.
- `_library`, `_cache`: Compile and load. A library's key covers its source, the compiler, the
  processor, and for the runtime jaxlib's interface.
- `native/runtime.cc`, `merger.h`, `pages.h`: The one library that knows XLA: threads, finding
  repeated ids, and huge pages.
- The other headers of `native`: The loops of the kernels, compiled for each width and type.

Each row belongs to one thread, by a hash of its id. That thread finds the row's entries, sums them
and steps the row, so there are no locks. Ids that are out of range are dropped before any is used.

The released calls pass a gradient and then an update from function to function, while a kernel
wants to write out neither. So a `RowSparse` carries `Shortcuts` inside a trace. A gradient knows
the one row that each of its bags shares. An update knows the new weights, which the step's kernel
can write on its way; `weights + update` takes those if it is given the same array in the same
trace. What the program leaves unused is never computed.
"""

from ._calls import is_stored
from ._directories import blanks, commit_keys, plan_keys
from ._lookups import LOOKING_UP, MERGING, look_up, merge
from ._primitive import may_apply, run, run_with_options
from ._report import explain_kernels
from ._surroundings import PRIMITIVE_NAME
from ._switch import xla_only
from ._visits import Add, Bags, Merged, Put, Visit, visit, visit_those_that_can
