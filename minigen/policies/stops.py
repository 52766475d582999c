"""Stop strings end free text. They never cut a thought, a call or a constrained answer."""

from collections.abc import Collection, Sequence

from minigen.core.job import Job, Point, Policy
from minigen.core.sampler import Draw
from minigen.policies.forcing import Forcing
from minigen.policies.reading import before_any_part, place_of


class Stops(Policy):
    def __init__(self, forcing: Forcing, texts: Sequence[str], tokens: Collection[int]) -> None:
        """`tokens` are stop strings that have no text, as each is a special token. The job treats them as end ids."""
        self.forcing, self.texts, self.tokens = forcing, [text.encode() for text in texts], tokens

    def shape(self, job: Job, point: Point, draw: Draw) -> Draw:
        """They are allowed wherever an end token is. Once the budget has bound, its own mask must decide."""
        if draw.mask or not self.tokens or point.reason == "length" or not (mask := job.guide.mask(point.state)):
            return draw
        widened = bytearray(mask)
        for token in self.tokens:
            widened[token] = mask[min(job.vocabulary.eos_ids)]
        return draw._replace(mask=bytes(widened))

    def review(self, job: Job, point: Point) -> Point | None:
        """The answer is closed just before the string, so that its tokens and their logprobs spell only the text."""
        place = place_of(point)
        if place.stage != "text":
            return None
        new = job.last.size if place_of(job.last).stage == "text" else place.start
        found = [job.text.find(stop, max(new - len(stop) + 1, place.start)) for stop in self.texts]
        if (at := min((at for at in found if at >= 0), default=None)) is None:
            return None
        if closed := self.forcing.close_at(job, at, None, "stop"):
            return closed
        # There is no room to spell the token's first part again, so the token stays and only its text is cut.
        return point._replace(size=at, done=True) if point.position <= job.max_tokens else None

    def settled(self, job: Job) -> int:
        place, size = place_of(job.last), job.last.size
        if place.stage != "text":
            return size
        return min(before_any_part(job.text, stop, place.start, size) for stop in self.texts)
