"""The check that contenders do the same work, without which their times could not be compared."""

from collections.abc import Collection, Mapping

import numpy as np

from benchmarks.contenders.lineup import Entry
from benchmarks.workloads import Problem

STEPS = 3
RELATIVE_TOLERANCE = 1e-3  # Of the distance a weight moved, not of the weight.
ROUNDING = 2e-7  # A few float32 roundings of a weight under 1.
_SAMPLES = 2000


class DisagreementError(Exception):
    """A contender's weights are not what the rule should give."""


def check_agreement(
    entries: Mapping[str, Entry], problem: Problem, first_step_only: Collection[str] = ()
) -> None:
    """Trains freshly loaded entries for a few steps, comparing a sample of rows after each.

    Args:
        entries: By name. The others are compared with the first.
        problem: What they have loaded.
        first_step_only: Entries whose rule goes on moving absent rows, as dense Adam does. That
            equals the lazy rule for one step only.

    Raises:
        DisagreementError: If weights differ, or the rows that moved are not those looked up.
    """
    whole = problem.concatenated()
    ids = whole.ids[:STEPS]
    rng = np.random.default_rng(0)
    listed, anywhere = rng.choice(ids.ravel(), _SAMPLES), rng.integers(whole.rows[0], size=100)
    rows = np.union1d(listed, anywhere)
    initial = problem.initial_at(rows)
    for step in range(STEPS):
        moves = {}
        for name, entry in entries.items():
            if step == 0 or name not in first_step_only:
                entry.run(1)
                moves[name] = np.array(entry.read(rows.tolist())) - initial
        compare_moves(moves, touched=np.isin(rows, ids[: step + 1]))


def compare_moves(moves: Mapping[str, np.ndarray], touched: np.ndarray) -> None:
    """Raises unless everyone moved exactly the `touched` rows, and as far as the first did."""
    reference = next(iter(moves), "")
    for name, move in moves.items():
        if not np.isfinite(move).all():
            raise DisagreementError(f"{name} has weights that are not finite.")
        if (move[~touched] != 0).any():
            raise DisagreementError(f"{name} changed rows that no batch looked up.")
        if (np.abs(move[touched]).max(-1) < 100 * ROUNDING).any():  # One weight may swing back.
            raise DisagreementError(f"{name} did not move weights that a batch looked up.")
        if not np.allclose(move, moves[reference], rtol=RELATIVE_TOLERANCE, atol=ROUNDING):
            gap = np.abs(move - moves[reference]).max()
            raise DisagreementError(f"{name}'s weights differ from {reference}'s by {gap:.2g}.")
