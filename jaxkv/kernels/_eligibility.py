"""Which programs may have kernels, as far as that is known while they are traced."""

from jaxkv.core.tracing import is_tracing
from jaxkv.kernels.core import SWITCH, Mode, is_switched_off, mode, note, reason_for_no_kernels

_SWITCHED_OFF = f"{SWITCH} is 0"


def may_apply(*names: str) -> bool:
    """Whether work on rows may yet go to a kernel. Outside `jit`, none does.

    If it may not, the reason is recorded under each of `names` for `explain_kernels`.
    """
    if mode() is Mode.XLA_ONLY or not is_tracing():
        return False
    if mode() is Mode.WITHOUT_KERNELS:
        obstacle = reason_for_no_kernels()
    elif is_switched_off():
        obstacle = _SWITCHED_OFF
    else:
        return True
    for name in names if obstacle else ():
        note(name, obstacle)
    return False
