"""The tokens of an answer, each with everything needed to go on from just after it. Rewinding is truncation."""

import re
from typing import NamedTuple

from minigen.automata.job_guide import _is_prose
from minigen.automata.masks import Masker, State
from minigen.automata.ropes import Rope
from minigen.engine.cursor import Cursor
from minigen.engine.sampler import Report

_WORDS_IN_STRING = re.compile(rb'[^"]*[^][{}:,"\s][^"]*')
_BARE_VALUE = re.compile(rb"\s*[-+.\w]+")


class Point(NamedTuple):
    """An answer just after one token. The first point of a trail has no token."""

    token: int = -1
    size: int = 0  # bytes of text so far
    state: State | None = None  # of the constraint, if there is one
    cursor: Cursor | None = None  # if the constraint is a schema
    penalized: bool = False  # whether this token counts toward the penalties
    ending: Rope | None = None  # a way to finish that fits the budget
    forced: tuple[int, ...] = ()  # tokens that must come next, to close a loop or finish in time
    report: Report | None = None
    drafted: bool = False
    budgeted: bool = False

    def then(self, token: int, text: bytes, masker: Masker | None) -> "Point":
        """The next point. `text` is the whole answer with this token. It has no state if the token is illegal."""
        if self.state is None or masker is None:
            return Point(token, len(text), penalized=True)
        state, cursor, penalized = masker.advance(self.state, token), None, True
        if self.cursor and state:
            cursor = self.cursor.advance(text, self.size)
            in_string = cursor.string_start is not None
            if in_string and not cursor.in_key and _is_prose(state.term):
                cursor = cursor._replace(last_prose=len(text))
            # Penalising a quote or a comma would close lists early, and penalising a key would drop it.
            content = (_WORDS_IN_STRING if in_string else _BARE_VALUE).fullmatch(text, self.size)
            penalized = content is not None and not cursor.in_key
        return Point(token, len(text), state, cursor, penalized, state.ending if state else None, self.forced[1:])
