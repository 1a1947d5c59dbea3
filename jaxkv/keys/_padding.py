"""Which values of a column stand for no id."""

import dataclasses


@dataclasses.dataclass(frozen=True, repr=False)
class Padding:
    """The values that are no id. By default they are -1 and all missing values.

    Attributes:
        keys: The keys of the values that a user has listed.
        has_missing: Whether None, NaN and null count. If not, they are refused.
        has_minus_one: Whether a signed -1 does. Its key is also that of 2**64 - 1, which is an id.
    """

    keys: tuple[int, ...] = ()
    has_missing: bool = True
    has_minus_one: bool = True

    def __repr__(self) -> str:
        keys = [key - 2**64 * (key >= 2**63) for key in self.keys]
        return repr((*[-1] * self.has_minus_one, *[None] * self.has_missing, *keys))


NO_ID = Padding()
