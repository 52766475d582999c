"""The tokens of an answer, each with everything needed to go on from just after it. Rewinding is truncation."""

import re
from typing import NamedTuple

from minigen.automata.cache import memo
from minigen.automata.distinct import Distinct
from minigen.automata.endings import Ending
from minigen.automata.masks import Masker
from minigen.automata.spelling import Spelled
from minigen.automata.terms import EMPTY, Cat, Or, Term, Words
from minigen.automata.walks import first_bytes
from minigen.engine.cursor import Cursor
from minigen.engine.sampler import Report

_WORDS_IN_STRING = re.compile(rb'[^"]*[^][{}:,"\s][^"]*')
_BARE_VALUE = re.compile(rb"\s*[-+.\w]+")


class Point(NamedTuple):
    """An answer just after one token. The first point of a trail has no token."""

    token: int = -1
    size: int = 0  # bytes of text so far
    state: Term | None = None  # of the constraint, if there is one
    cursor: Cursor | None = None  # if the constraint is a schema
    penalized: bool = False  # whether this token counts toward the penalties
    ending: Ending | None = None  # a way to finish that fits the budget
    forced: tuple[int, ...] = ()  # tokens that must come next, to close a loop or finish in time
    report: Report | None = None
    drafted: bool = False
    budgeted: bool = False

    def then(self, token: int, text: bytes, masker: Masker | None) -> "Point":
        """The next point. `text` is the whole answer with this token. Its state is EMPTY if the token is illegal."""
        if self.state is None or masker is None:
            return Point(token, len(text), penalized=True)
        state, cursor, penalized = masker.advance(self.state, token), None, True
        if self.cursor and state is not EMPTY:
            cursor = self.cursor.advance(text, self.size)
            in_string = cursor.string_start is not None
            if in_string and not cursor.in_key and _is_prose(state):
                cursor = cursor._replace(last_prose=len(text))
            # Penalising a quote or a comma would close lists early, and penalising a key would drop it.
            content = (_WORDS_IN_STRING if in_string else _BARE_VALUE).fullmatch(text, self.size)
            penalized = content is not None and not cursor.in_key
        return Point(token, len(text), state, cursor, penalized, masker.endings.of(state), self.forced[1:])


@memo
def _is_prose(state: Term) -> bool:
    """Whether a string is open to any words here, unlike a label, a date or an id."""
    if isinstance(state, Or):
        return any(map(_is_prose, state.parts))
    if isinstance(state, Cat | Distinct):
        return _is_prose(state.head if isinstance(state, Cat) else state.value)
    return isinstance(state, Spelled) and not isinstance(state.text, Words) and len(first_bytes(state)) >= 26
