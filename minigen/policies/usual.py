"""Where only one text can come next, it is written with the tokens that the tokenizer would give it.

A mask allows every way to cut a text into tokens. A model that did not want that text picks odd ones, such as
s|hi|pp|i|ng, which cost passes and look like nothing it was trained on.
"""

import codecs
import functools
from collections.abc import Callable

from minigen.automata.job_guide import JobGuide
from minigen.core.job import Job, Point, Policy
from minigen.core.sampler import Draw
from minigen.policies.forcing import masked, without


class UsualTokens(Policy):
    def __init__(self, guide: JobGuide, usual: Callable[[bytes], tuple[int, ...]]) -> None:
        self.guide = guide
        self._usual = functools.lru_cache(maxsize=256)(usual)

    def shape(self, job: Job, point: Point, draw: Draw) -> Draw:
        """Of the tokens that cover only part of the text, one is left. Any that covers it all may reach beyond it."""
        if draw.mask:
            return draw
        mask = self.guide.mask(point.state)
        draw = draw._replace(mask=mask)
        if _is_wide(mask) or len(text := self.guide.forced_text(point.state)) < 2:
            return draw
        token = self.first_token(text)
        state = None if token is None else self.guide.advance(point.state, token)
        if state is None or not self.guide.fits(state, job.max_tokens - point.position - 1):
            return draw
        odd = [prefix for prefix in self.guide.prefixes(text) if prefix != token]
        return masked(draw, without(mask, odd), "usual tokens") if odd else draw

    def first_token(self, text: bytes) -> int | None:
        try:
            whole = codecs.utf_8_decode(text, "strict", False)[1]
        except UnicodeDecodeError as error:  # a marker's symbol, or the rest of a character
            whole = error.start
        return next(iter(self._usual(text[:whole])), None)


@functools.lru_cache(maxsize=32)
def _is_wide(mask: bytes) -> bool:
    """Most steps are inside free text, where the same mask comes again and says at once that nothing is forced."""
    return mask.count(1) > len(mask) // 2
