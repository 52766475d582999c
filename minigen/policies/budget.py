"""Every constrained answer is complete within `max_tokens`.

Each state has a known ending, and its cost is the fewest tokens that spell it. A job never leaves a state whose ending
fits for one whose ending does not: such a token is turned down, and the model chooses again among those that fit. The
end token is free, so there is one more draw at the limit, which tells "stop" from "length".
"""

from minigen.core.job import Job, Point, Policy
from minigen.core.sampler import Draw
from minigen.policies.forcing import Forcing, masked, only

SLACK = 8  # with fewer tokens than this to spare, a choice would often be turned down and cost a second pass


class Budget(Policy):
    """Its note says whether a token was turned down at that point."""

    def __init__(self, forcing: Forcing) -> None:
        self.forcing, self.guide = forcing, forcing.guide

    def shape(self, job: Job, point: Point, draw: Draw) -> Draw:
        if draw.mask or not self._is_tight(job, point):
            return draw
        mask = self.guide.mask_within(point.state, job.max_tokens - point.position - 1)
        if 1 in mask:
            return masked(draw, mask, "budget")
        return masked(draw, only(self.guide.spell(self.guide.ending(point.state))[0], job), "budget")

    def review(self, job: Job, point: Point) -> Point | None:
        if self.guide.fits(point.state, job.max_tokens - point.position):
            return None
        last = job.last._replace(reason="length")
        # The tight mask judges a whole group of tokens by one of them, so on rare occasions it too lets one through.
        if self._is_tight(job, job.last) or last.position == job.max_tokens:
            return self.forcing.finish(last, "budget")
        return last.noting(Budget, True)

    def _is_tight(self, job: Job, point: Point) -> bool:
        """Whether to offer only the tokens that fit. That mask is costly, so it waits until the budget has bound."""
        if point.reason != "length":
            return False
        return point.notes[Budget] or not self.guide.fits(point.state, job.max_tokens - point.position - SLACK)
