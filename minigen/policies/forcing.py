"""Tokens that must come next. Other policies use this to end a list, a thought or a whole answer where they choose.

The model still reads each forced token, so it goes on from the text that the caller will see.
"""

import bisect
from collections.abc import Iterable
from typing import Any, NamedTuple

from minigen.automata.job_guide import JobGuide
from minigen.core.job import Job, Point, Policy
from minigen.core.sampler import Draw

END = -1  # as the last forced token, this ends the answer


class Forced(NamedTuple):
    tokens: tuple[int, ...] = ()
    cause: str = ""


def forced_at(point: Point) -> Forced:
    return point.notes[Forcing]


def masked(draw: Draw, mask: bytes | bytearray, cause: str) -> Draw:
    """The first policy to set a mask decides. Its `cause` is what `--explain` shows."""
    return draw._replace(mask=bytes(mask), extras={**draw.extras, "cause": cause})


def only(token: int, job: Job) -> bytearray:
    mask = bytearray(len(job.vocabulary))
    mask[token] = 1
    return mask


def without(mask: bytes, tokens: Iterable[int]) -> bytearray:
    narrowed = bytearray(mask)
    for token in tokens:
        narrowed[token] = 0
    return narrowed


def last_within(job: Job, offset: int) -> Point:
    """The last point of the trail whose text ends at or before an offset."""
    return job.trail[bisect.bisect_right(job.trail, offset, key=lambda point: point.size) - 1]


class Forcing(Policy):
    first_note = Forced()

    def __init__(self, guide: JobGuide) -> None:
        self.guide = guide

    def note(self, job: Job, before: Point, point: Point) -> Forced:
        forced = forced_at(before)
        return Forced(forced.tokens[1:], forced.cause) if forced.tokens else forced

    def shape(self, job: Job, point: Point, draw: Draw) -> Draw:
        tokens, cause = forced_at(point)
        return masked(draw, only(tokens[0], job), cause) if tokens else draw

    def review(self, job: Job, point: Point) -> Point | None:
        """Forced tokens were checked when they were chosen, so no later policy is asked."""
        if not forced_at(job.last).tokens:
            return None
        return point._replace(done=True) if forced_at(point).tokens == (END,) else point

    def force(self, point: Point, tokens: tuple[int, ...], cause: str) -> Point:
        return point._replace(done=tokens == (END,)).noting(Forcing, Forced(tokens, cause))

    def finish(self, point: Point, cause: str) -> Point:
        """Write the known ending."""
        return self.force(point, (*self.guide.spell(self.guide.ending(point.state)), END), cause)

    def close_at(self, job: Job, offset: int, closer: bytes | None, cause: str) -> Point | None:
        """Keep the text before `offset`, and write `closer` there or, with None, end there.

        Returns None if the constraint or the budget does not allow that.
        """
        size = last_within(job, offset).size
        base = job.trail[bisect.bisect_left(job.trail, size, key=lambda point: point.size)]  # some tokens have no text
        text = bytes(job.text[size:offset]) + (closer or b"")
        tokens = self.guide.spell(text)
        state = self.state_after(base.state, tokens)
        if state is None or (text and not tokens):
            return None
        if not self.guide.fits(state, job.max_tokens - base.position - len(tokens)):
            return None
        if closer is None:
            return None if self.guide.ending(state) else self.force(base, (*tokens, END), cause)
        return self.force(base, tokens, cause)

    def state_after(self, state: Any, tokens: Iterable[int]) -> Any:
        for token in tokens:
            if (state := self.guide.advance(state, token)) is None:
                break
        return state
