"""A guide in the shape of mlx-lm's logits processors."""

from typing import cast

import mlx.core as mx

from minigen.automata.guide import Guide


class LogitsProcessor:
    """Its place is worked out from the tokens that it is given, so a rewind or a next answer cannot leave it astray."""

    def __init__(self, guide: Guide) -> None:
        self._guide = guide
        self._prompt: list[int] | None = None
        self._answer: list[int] = []
        self._states = [guide.start]  # before each token of the answer, and after the last

    def __call__(self, tokens: mx.array, logits: mx.array) -> mx.array:
        """`tokens` is the prompt, or its end, and the answer so far. `logits` is [..., vocabulary or a few more]."""
        self._move_to(cast(list[int], tokens.tolist()))
        mask = self._guide.mask(self._states[-1])[: logits.shape[-1]]
        return mx.where(mx.pad(mask, (0, logits.shape[-1] - mask.size)), logits, -mx.inf)

    def _move_to(self, tokens: list[int]) -> None:
        start = len(self._prompt or ())
        answer = tokens[start:]
        kept = answer[:-1]  # a step adds one token, after dropping any that were drafted in vain
        if not answer or tokens[:start] != self._prompt or kept != self._answer[: len(kept)]:
            self._prompt, self._answer, self._states = tokens, [], [self._guide.start]
            return
        following = self._guide.advance(self._states[len(kept)], answer[-1])
        self._answer, self._states[len(answer) :] = answer, [following]
