"""Where the budget meets a marker: a thought is closed in time, and a call that cannot be finished is never started."""

from dataclasses import dataclass

from minigen.core.job import BaseJob, Policy, Snapshot
from minigen.policies.forcing import Forcing
from minigen.policies.tracker import UNDECIDED, StageTracker, progress_of

MAX_CHARACTER_BYTES = 4


@dataclass(eq=False)
class ThoughtLimit(Policy):
    forcing: Forcing
    tracker: StageTracker
    closer: bytes
    tokens: int

    def after_sample(self, job: BaseJob, snapshot: Snapshot) -> Snapshot | None:
        if snapshot.position < self.tokens or progress_of(snapshot).stage != "thought":
            return None
        end = self.tracker.shown_end(job, snapshot if snapshot.position == self.tokens else job.last)
        for offset in range(end, max(end - MAX_CHARACTER_BYTES, -1), -1):  # the text may end inside a character
            if closed := self.forcing.close_at(job, offset, self.closer, "thinking limit"):
                return closed
        return None


@dataclass(eq=False)
class ProseLimit(Policy):
    """Prose simply ends when the model wants what no longer fits. Part of a marker would otherwise be left in it."""

    forcing: Forcing
    tracker: StageTracker

    def after_sample(self, job: BaseJob, snapshot: Snapshot) -> Snapshot | None:
        in_prose = progress_of(job.last).stage in ("text", "gap", *UNDECIDED)
        if not in_prose or self.forcing.fits(snapshot.state, job.max_tokens - snapshot.position):
            return None
        ended = self.forcing.close_at(job, self.tracker.shown_end(job, job.last), None, "budget")
        return ended and ended._replace(reason="length")
