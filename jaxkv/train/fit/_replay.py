"""Passing over the batches that an earlier run has trained on, and over no others."""

from jaxkv.distributed import ProcessGroup
from jaxkv.io.storage import Location

from ._checkpoints import Resumption
from ._feed import Feed

_REMEDY = (
    "To resume, pass the same batches as before, from the first, and seed any shuffling. To train "
    "on new batches, as every day, get the state with `jaxkv.restore` and pass that to "
    "`fit(resume=True)`; if the last call was cut short and its batches are gone, leave out "
    "`resume` once."
)


def pass_over(
    feed: Feed, resumptions: list[Resumption], may_be_new: bool, path: Location, job: ProcessGroup
) -> Resumption | None:
    """Finds the recorded call that had these batches, and skips those that it has trained on.

    Returns None if the batches are new, and `feed` is then at its start.
    """
    is_known = len(resumptions) == 1 and not may_be_new
    chosen = next((x for x in resumptions if _begins(feed, x, is_known, may_be_new, job)), None)
    if chosen is None and may_be_new:
        return None
    problem: str | None = "its first batch was another"
    if chosen is not None:
        problems = job.together("resume", lambda: _go_to(feed, chosen))
        problem = next(filter(None, problems.values()), None)
    if problem is None:
        return chosen
    if not may_be_new:
        raise ValueError(
            f"These are not the batches that the checkpoint at {path} was trained on: {problem}. "
            f"{_REMEDY}"
        )
    if not all(job.together("a new call", feed.rewind).values()):
        raise ValueError(
            f"These batches begin like those of the last call at {path}, but {problem}. They "
            "cannot be read again, so none was trained on. Pass a list, or leave out `resume`."
        )
    return None


def _begins(
    feed: Feed, resumption: Resumption, is_known: bool, may_be_new: bool, job: ProcessGroup
) -> bool:
    """Whether the workers' first batch is that of a call.

    If the call recorded no first batch, it counts as the same unless the batches `may_be_new`.
    """
    position = resumption.call.position

    def difference() -> int | None:
        if position.first is None or (is_known and feed.can_jump_to(position)):
            return None
        return (-1 if (first := feed.first()) is None else first) - position.first

    found = [x for x in job.together("the first batch", difference).values() if x is not None]
    return not sum(found) if found else not may_be_new


def _go_to(feed: Feed, resumption: Resumption) -> str | None:
    """Moves the feed to a call's position. Says how the batches differ, if they do."""
    position = resumption.call.position
    has_jumped = feed.can_jump_to(position) and feed.jump_to(position)
    problem = None if has_jumped else feed.read_to(position)
    # Reading its end leaves a source as that call did, for the later ones that share it.
    if not problem and resumption.is_passed and position.is_at_end and not feed.is_empty():
        return f"its call ended after {position.batches} batches, but there are more"
    return problem
