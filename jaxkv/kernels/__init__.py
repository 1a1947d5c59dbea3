"""The operations on rows. Each has a reference in plain JAX, and kernels for CPUs and for CUDA.

| Module | Operations |
| --- | --- |
| `_lookups` | Looking rows up, and pooling bags |
| `_merging` | Finding repeated ids, and summing their rows |
| `_rows` | Writing and adding rows |
| `_stepping` | Merging, a rule and writing back, in one pass. `_blocks` does them in turn. |
| `_directories` | Finding the rows of a vocabulary's keys, and giving rows to new keys |
| `_starting` | Starting the rows of new keys afresh, and putting back what they held |
| `_texts` | The digests of strings, on the host and outside any program |

An operation takes the tasks of many tables, and puts them in one equation of `_primitive`. Its
lowering picks a platform's `Backend` or the reference, since only then are the platform, the
devices and an export known. Code that reads a traced program traces it under `xla_only`, and so
sees no such equation.

- `_eligibility`, `_platforms`: Which programs may use kernels, and from which backend.
- `_packed`: Runs an operation on tables whose rows lie in lines.
- `_trial`: Compares a GPU's kernels with XLA before they are trusted.
- `_identity`: Tells whether two processes have the same kernels.
- `core`, `reference`, `cpu`, `cuda`: What the platforms share, and the three implementations.
"""

from jaxkv.kernels.core import Bags, Lines, Lookup, emulating_cuda, without_kernels, xla_only

from ._blocks import KernelStep, RowBlock, StepResult, step_unfused
from ._directories import (
    KeyBatch,
    commit_each,
    commit_keys,
    find_each,
    find_keys,
    plan_each,
    plan_keys,
)
from ._eligibility import may_apply
from ._identity import kernels_identity
from ._lookups import LOOKING_UP, POOLING, look_up, look_up_unordered, take_rows
from ._merging import Entries, Merge, merge, merge_and_sum
from ._packed import run_on_packed
from ._platforms import backend_for
from ._primitive import is_operation, lower_with
from ._report import explain_kernels
from ._rows import add_entries, add_rows, put_each, put_rows, replace_rows
from ._starting import NewRows, Start, Started, Undo, put_back, start_rows
from ._stepping import STEPPING, JointFunction, step, step_jointly
from ._texts import digest_texts

lower_with(backend_for)
