"""Native row kernels for the CPU, each beside the XLA code that it stands in for."""

from ._calls import is_stored
from ._directories import blanks, commit_keys, plan_keys
from ._lookups import LOOKING_UP, MERGING, look_up, merge
from ._primitive import may_apply, run, run_with_options
from ._report import explain_kernels
from ._surroundings import PRIMITIVE_NAME
from ._switch import xla_only
from ._visits import Add, Bags, Merged, Put, Visit, visit, visit_those_that_can
