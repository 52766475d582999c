"""Where the budget meets a marker: a thought is closed in time, and a call that cannot be finished is never started."""

from minigen.core.job import Job, Point, Policy
from minigen.policies.forcing import Forcing
from minigen.policies.reading import UNDECIDED, Reading, place_of

MAX_CHARACTER_BYTES = 4


class ThoughtLimit(Policy):
    def __init__(self, forcing: Forcing, reading: Reading, closer: bytes, tokens: int) -> None:
        self.forcing, self.reading, self.closer, self.tokens = forcing, reading, closer, tokens

    def review(self, job: Job, point: Point) -> Point | None:
        if point.position < self.tokens or place_of(point).stage != "thought":
            return None
        end = self.reading.shown_end(job, point if point.position == self.tokens else job.last)
        for offset in range(end, max(end - MAX_CHARACTER_BYTES, -1), -1):  # the text may end inside a character
            if closed := self.forcing.close_at(job, offset, self.closer, "thinking limit"):
                return closed
        return None


class ProseLimit(Policy):
    """Prose simply ends when the model wants what no longer fits. Part of a marker would otherwise be left in it."""

    def __init__(self, forcing: Forcing, reading: Reading) -> None:
        self.forcing, self.reading = forcing, reading

    def review(self, job: Job, point: Point) -> Point | None:
        in_prose = place_of(job.last).stage in ("text", "gap", *UNDECIDED)
        if not in_prose or self.forcing.guide.fits(point.state, job.max_tokens - point.position):
            return None
        ended = self.forcing.close_at(job, self.reading.shown_end(job, job.last), None, "budget")
        return ended and ended._replace(reason="length")
