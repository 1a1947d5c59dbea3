"""Passing over the batches that an earlier run has trained on, and over no others."""

from pathlib import Path

from jaxkv.distributed import ProcessGroup

from ._checkpoints import Resumption
from ._feed import Feed

_REMEDY = (
    "To resume, pass the same batches as before, from the first, and seed any shuffling. To train "
    "on new batches, as every day, get the state with `jaxkv.restore` and pass that to "
    "`fit(resume=True)`; if the last call was cut short and its batches are gone, leave out "
    "`resume` once."
)


def pass_over(feed: Feed, resumption: Resumption, path: Path, job: ProcessGroup) -> bool:
    """Returns False, with `feed` at its start, if these are the batches of a new call."""
    position, is_open = resumption.call.position, resumption.is_open
    jumps = feed.can_jump_to(position)

    def difference() -> int | None:
        if position.first is None or (jumps and not is_open):
            return None
        return (-1 if (first := feed.first()) is None else first) - position.first

    def go_there() -> str | None:
        problem = None if jumps and feed.jump_to(position) else feed.read_to(position)
        # Reading its end leaves a source as that call did, for the later ones that share it.
        if not problem and resumption.is_passed and position.is_at_end and not feed.is_empty():
            return f"its call ended after {position.batches} batches, but there are more"
        return problem

    found = [x for x in job.together("the first batch", difference).values() if x is not None]
    if is_open and (sum(found) or not found):
        return False
    if sum(found):
        problem: str | None = "its first batch was another"
    else:
        problem = next(filter(None, job.together("resume", go_there).values()), None)
    if problem is None:
        return True
    if not is_open:
        raise ValueError(
            f"These are not the batches that the checkpoint at {path} was trained on: {problem}. "
            f"{_REMEDY}"
        )
    if not all(job.together("a new call", feed.rewind).values()):
        raise ValueError(
            f"These batches begin like those of the last call at {path}, but {problem}. They "
            "cannot be read again, so none was trained on. Pass a list, or leave out `resume`."
        )
    return False
