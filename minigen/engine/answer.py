"""One answer as it is written: what may come next, and what to do with the token that the model chose.

Each token is accepted, or turned down for one of two reasons, and the position is then drawn again:
it would not leave enough budget to finish, or it would repeat an item of a unique array. An accepted token may
confirm a loop, and the answer is then rewound and closed. Nothing here touches the model.
"""

import bisect
from collections.abc import Sequence

import mlx.core as mx

from minigen.automata.masks import masker_for
from minigen.constraint import JsonSchema
from minigen.core.terms import EPSILON, follow
from minigen.core.vocabulary import Vocabulary
from minigen.engine import loops
from minigen.engine.budget import Budget
from minigen.engine.cursor import Cursor
from minigen.engine.request import FinishReason, Request
from minigen.engine.sampler import Draw, Pick
from minigen.engine.trail import Point
from minigen.errors import ModelError, RequestError
from minigen.text.output import Output

SLACK = 8  # with fewer tokens than this to spare, a choice would often be turned down and cost a second pass


class Answer:
    def __init__(self, request: Request, vocabulary: Vocabulary, max_tokens: int, starts_text: bool) -> None:
        self.request, self.vocabulary, self.max_tokens = request, vocabulary, max_tokens
        strips_space = vocabulary.strips_space and starts_text
        self.output = Output(request.stop or (), strips_space)
        self.trail = [Point()]
        self.masker, self.budget = None, None
        self._chose_end = self._budget_bound = self._cut_a_loop = False
        self._dropped = 0  # tokens lost to rewinds
        self._refusals: set[int] = set()  # positions where a choice was turned down
        self._banned: dict[int, list[int]] = {}  # by position: first tokens of duplicates
        if request.constraint:
            self.masker = masker_for(vocabulary)
            self.budget = Budget(self.masker)
            start = self.masker.start(request.constraint._start(strips_space))
            cursor = Cursor() if isinstance(request.constraint, JsonSchema) else None
            ending = start.ending
            self.trail = [Point(state=start, cursor=cursor, ending=ending)]
            if ending and not self.budget.fits(ending, max_tokens):
                limit = "max_tokens is" if max_tokens == request.max_tokens else "the context window has room for"
                needed = len(self.budget.spell(ending.text()))
                raise RequestError(f"the constraint needs {needed} tokens, but {limit} {max_tokens}")

    @property
    def tokens(self) -> list[int]:
        return [point.token for point in self.trail[1:]]

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the answer is complete, or None. It is derived, so that an interrupted step cannot leave it wrong."""
        last = self.trail[-1]
        hit_stop = self.output.stop_at is not None and last.size == len(self.output.data)
        if self._chose_end or hit_stop or (last.state and last.state.term is EPSILON):
            return "length" if self._budget_bound else "repetition" if self._cut_a_loop else "stop"
        # A constrained answer gets one more draw at the limit: the end token is free, and tells "stop" from "length".
        return "length" if last.state is None and len(self.trail) > self.max_tokens else None

    def draw(self, trail: Sequence[Point], seed: int) -> Draw:
        """How to choose the token after a trail, which may run ahead of the answer's own."""
        request, point, position = self.request, trail[-1], len(trail) - 1
        has_penalty = request.repetition_penalty or request.presence_penalty or request.frequency_penalty
        applies = has_penalty and not (point.cursor and point.cursor.in_key)
        penalized = [earlier.token for earlier in trail if earlier.penalized] if applies else []
        banned = () if point.forced else self._banned.get(position, ())
        return Draw(request, seed, position, self._mask(trail), penalized, banned)

    def _mask(self, trail: Sequence[Point]) -> mx.array | None:
        point, position, masker, budget = trail[-1], len(trail) - 1, self.masker, self.budget
        if point.forced:
            return mx.arange(len(self.vocabulary)) == point.forced[0]
        if not (masker and budget and (state := point.state)):
            return None
        if self._is_tight(point, position):
            room = self.max_tokens - position - 1
            return mx.array(masker.mask_where(state, lambda after: budget.fits(after.ending, room))) > 0  # type: ignore
        # Masking a duplicate's last token would make the model disguise it. Let it be chosen, and then drop it.
        in_list = self.request.stop_loops and point.cursor and point.cursor.arrays() and not point.cursor.in_key
        return mx.array(masker.mask(state, with_repeats=bool(in_list) and position not in self._refusals)) > 0  # type: ignore

    def _is_tight(self, point: Point, position: int) -> bool:
        """Whether to offer only the tokens that fit. That mask is costly, so it waits until the budget has bound."""
        if not (self.budget and self._budget_bound):
            return False
        return position in self._refusals or not self.budget.fits(point.ending, self.max_tokens - position - SLACK)

    def accept(self, pick: Pick, drafted: bool) -> bool:
        """Take the model's choice. Returns whether the answer simply grew by that token."""
        last, position, token = self.trail[-1], len(self.trail) - 1, pick.token
        if token is None:
            if last.forced or not (self._budget_bound or position in self._banned):
                raise ModelError("the model's logits are not finite; try dtype='float32'")
            self._no_token_left(position)
            return False
        if token in self.vocabulary.eos_ids:
            self._chose_end = True
            return False
        text = bytes(self.output.data[: last.size]) + self.vocabulary.tokens[token]
        point = last.then(token, text, self.masker)
        if self.masker and not point.state:
            self._refuse_duplicate(text)
            return False
        if self.budget and not last.forced and not self.budget.fits(point.ending, self.max_tokens - position - 1):
            self._refuse_too_long()
            return False
        self.output.write(last.size, text[last.size :])
        self.trail.append(point._replace(report=pick.report, drafted=drafted, budgeted=self._is_tight(last, position)))
        if self.request.stop_loops and point.cursor and not last.forced:
            return not any(self._close_at(*cut) for cut in loops.cuts(self.output.data, point.cursor, last.size))
        return True

    def release(self) -> None:
        """Let a stream have the text that no rewind can reach."""
        point = self.trail[-1]
        text = self.output.data[: point.size]
        cursor = point.cursor if self.request.stop_loops else None
        self.output.release(loops.settled(text, cursor) if cursor else len(text))

    def _refuse_too_long(self) -> None:
        # Under the budget's own mask this is rare: that mask judges a whole group of tokens by one of them.
        position = len(self.trail) - 1
        if self._is_tight(self.trail[-1], position) or position == self.max_tokens:
            self._force_ending()
        self._budget_bound = True
        self._refusals.add(position)

    def _no_token_left(self, position: int) -> None:
        if self._banned.pop(position, None):
            self._refusals.add(position)
        else:
            self._force_ending()

    def _force_ending(self) -> None:
        point = self.trail[-1]
        assert point.ending and self.budget
        self.trail[-1] = point._replace(forced=self.budget.spell(point.ending.text()))
        self._chose_end = not point.ending.size

    def _refuse_duplicate(self, text: bytes) -> None:
        """End the list before the duplicate; if it may not end yet, choose again from the item's first word."""
        cursor, position = self.trail[-1].cursor, len(self.trail) - 1
        if position in self._refusals or self._is_tight(self.trail[-1], position):
            return self._force_ending()
        self._refusals.add(position)
        if not cursor or not (frame := loops.duplicate(text, cursor)):
            return None
        if self._close_at(frame.items[-1].end, b"]"):
            return None
        cursors = [point.cursor for point in self.trail[:-1]]
        starts = (index for index, seen in enumerate(cursors) if seen and seen.last_prose > frame.start)
        if (first := next(starts, None)) is not None:
            banned = [*self._banned.get(first, ()), self.trail[first + 1].token]
            if self._rewind(first, ()):
                self._banned[first] = banned
        return None

    def _close_at(self, offset: int, closer: bytes) -> bool:
        """Keep the text before `offset` and write `closer` there, if the schema and the budget allow."""
        index = bisect.bisect_right(self.trail, offset, key=lambda point: point.size) - 1
        point, text = self.trail[index], bytes(self.output.data[:offset]) + closer
        assert self.masker and self.budget and point.state and point.cursor
        ending = self.masker.endings.of(follow(point.state.term, text[point.size :]))
        if not ending or point.cursor.advance(text, point.size).string_start is not None:
            return False
        forced = self.budget.spell(text[point.size :])
        room = self.max_tokens - index - len(forced)
        return bool(forced) and self.budget.fits(ending, room) and self._rewind(index, forced)

    def _rewind(self, index: int, forced: tuple[int, ...]) -> bool:
        dropped = self._dropped + len(self.trail) - 1 - index
        if dropped > self.max_tokens:
            return False
        self.trail[index:] = [self.trail[index]._replace(forced=forced)]
        self._dropped, self._cut_a_loop = dropped, True
        self._refusals = {position for position in self._refusals if position < index}
        self._banned = {position: tokens for position, tokens in self._banned.items() if position < index}
        return True
