"""Work on views without a gradient, which is put off or done where their rows are stored."""

from ._across_rows import apply_deferred
from ._deferred import Cause, Deferred, of_view
from ._waves import Task, finish, in_waves
