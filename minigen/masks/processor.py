"""A guide in the shape of mlx-lm's logits processors.

mlx-lm passes the prompt and the answer so far, and does not say which is which, or whose they are. So a processor
remembers each unfinished answer. Tokens that are one more than such an answer go on from there, and others are a new
prompt. With a draft model, mlx-lm passes only the prompt's last token, and goes back after a wrong draft.
"""

import hashlib
from array import array
from collections import deque
from typing import NamedTuple, cast

import mlx.core as mx

from minigen.core.errors import ConstraintError, RequestError
from minigen.masks.guide import as_array
from minigen.masks.token_guide import FINISHED, State, TokenGuide

MAX_ANSWERS = 1024
MAX_STEPS_BACK = 64  # far more than a draft has


class Position(NamedTuple):
    state: State
    written: int  # tokens of the answer


class Answer:
    """One that the processor has seen begin. A list of tokens is known by its digest."""

    def __init__(self, may_go_back: bool) -> None:
        self.may_go_back = may_go_back  # as only an answer with a draft model does
        self.history: dict[bytes, Position] = {}  # its last positions, by the tokens up to each
        self.newest = b""  # the tokens at which it now stands

    def move_to(self, digest: bytes, position: Position, steps_back: int) -> None:
        """It remembers so many positions before this one, and none of a draft that went further."""
        kept = range(position.written - steps_back, position.written)
        self.history = {key: earlier for key, earlier in self.history.items() if earlier.written in kept}
        self.history[digest], self.newest = position, digest


class LogitsProcessor:
    def __init__(self, guide: TokenGuide, max_tokens: int | None) -> None:
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise RequestError(f"max_tokens must be an integer of at least 1, not {max_tokens!r:.40}")
        start = guide.start if max_tokens is None else guide.within(guide.start, max_tokens)
        if start is None:
            raise RequestError(f"the constraint needs {guide.needed(max_tokens or 0)}, but max_tokens is {max_tokens}")
        self._guide, self._start, self._max_tokens = guide, start, max_tokens
        self._answers: deque[Answer] = deque(maxlen=MAX_ANSWERS)  # the one that has stood still longest is forgotten

    def __call__(self, tokens: mx.array, logits: mx.array) -> mx.array:
        """`tokens` is the prompt, or its end, and the answer so far. `logits` is [..., vocabulary or a few more]."""
        state, written = self._position_after(cast(list[int], tokens.tolist()))
        if self._max_tokens is None:
            mask = self._guide.mask(state)
        else:
            mask = self._guide.mask_within(state, self._max_tokens - written - 1)
        return mx.where(as_array(mask[: logits.shape[-1]].ljust(logits.shape[-1], b"\0")), logits, -mx.inf)

    def _position_after(self, tokens: list[int]) -> Position:
        before, is_end = _digest(tokens[:-1]), tokens[-1] in self._guide.index.eos_ids
        if answer := self._answer_going_on_from(before, is_end):
            position = self._advanced(answer.history[before], tokens[-1])
            self._answers.remove(answer)
        else:
            answer, position = Answer(may_go_back=len(tokens) == 1), Position(self._start, 0)
        is_over = is_end and not answer.may_go_back  # a later prompt may then start like any part of it
        answer.move_to(_digest(tokens), position, 0 if is_over else MAX_STEPS_BACK)
        self._answers.appendleft(answer)
        return position

    def _answer_going_on_from(self, before: bytes, is_end: bool) -> Answer | None:
        """None if no answer has been there, which makes the tokens a new prompt. Only ends may follow an end."""
        visitors = [answer for answer in self._answers if before in answer.history]
        visitors = [answer for answer in visitors if is_end or answer.history[before].state is not FINISHED]
        if not visitors:
            return None
        # Equal prompts in a batch give equal answers, and any of those will do. Two that began at different tokens
        # have different states here, and there is no telling which is meant. With no candidate at all, the tokens
        # go back in an answer that has no draft.
        candidates = [answer for answer in visitors if answer.may_go_back or answer.newest == before]
        if len({answer.history[before].written for answer in candidates}) != 1:
            raise _ambiguous("these tokens branch off an answer that has not ended")
        return candidates[0]

    def _advanced(self, position: Position, token: int) -> Position:
        state = self._guide.advance(position.state, token)
        if state and self._max_tokens is not None and state is not FINISHED:
            state = self._guide.within(state, self._max_tokens - position.written - 1)
        if state is None:
            raise _ambiguous(f"token {token} is not allowed after the tokens before it")
        return Position(state, position.written + 1)


def _ambiguous(cause: str) -> ConstraintError:
    return ConstraintError(f"{cause}; if they are a new prompt, use a new processor for it")


def _digest(tokens: list[int]) -> bytes:
    return hashlib.blake2s(array("i", tokens)).digest()
