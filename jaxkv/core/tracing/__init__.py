"""Reading traced programs, and keeping compiled ones."""

from . import _control_flow as control_flow
from . import _jaxpr as jaxprs
from ._checks import CHECK, checked_zeros
from ._dataflow import NO_TAGS, Tags, all_tags, propagate
from ._evaluation import IDENTITIES, Environment, evaluate, evaluate_inlined
from ._jaxpr import Atom, ClosedProgram, Equation, EquationPath, Jaxpr, Program, Var
from ._liveness import live_body_outputs, live_variables, passes_gradient
from ._notices import if_computed
from ._program_cache import ProgramCache, fresh_jit
from ._tracers import is_traced, is_tracing
from ._trust import is_trusted, trusted, untrusted
