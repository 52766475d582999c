"""The guide of one running request: all that the engine and its policies may ask about a constraint."""

from collections.abc import Callable
from typing import Any, TypeVar

from minigen.automata.edges import first_bytes
from minigen.automata.masks import State, masker_for
from minigen.automata.speller import Speller
from minigen.automata.spelling import Spelled
from minigen.automata.waiting import Calls, NotReady
from minigen.automata.walks import Guarded
from minigen.core.memo import tabled
from minigen.core.terms import EMPTY, EPSILON, Term, Words, derive, fronts
from minigen.core.vocabulary import Vocabulary

__all__ = ["JobGuide", "NotReady", "State"]

MAX_FORCED_BYTES = 64
MIN_PROSE_BYTES = 26

T = TypeVar("T")


class JobGuide:
    """A mask has one byte for each token: 1 if it is allowed. Any method that takes a state may raise `NotReady`."""

    def __init__(self, term: Term, vocabulary: Vocabulary) -> None:
        self._masker = masker_for(vocabulary)
        self._speller = Speller(self._masker.root)
        self._calls = Calls()
        self.start = self._masker.start(term)

    def ready(self) -> bool:
        """Give the call that raised `NotReady` some more time. Returns whether no call is left unfinished."""
        return self._calls.ready()

    def close(self) -> None:
        """Abandon any unfinished call."""
        self._calls.close()
        self._speller = Speller(self._masker.root)

    def needed(self) -> int:
        """The tokens that the known ending of `start` takes. This never raises `NotReady`."""
        return self._speller.of_rope(self.start.ending).count

    def mask(self, state: State) -> bytes:
        return self._call(self._masker.mask, state, False)

    def mask_with_repeats(self, state: State) -> bytes:
        """The mask, and also the tokens that `advance` refuses only because a distinct value would repeat."""
        return self._call(self._masker.mask, state, True)

    def mask_within(self, state: State, room: int) -> bytes:
        """The mask, less the tokens after which `room` more could not finish. It may err either way, but rarely."""
        return self._call(self._mask_within, state, room)

    def advance(self, state: State, token: int) -> State | None:
        """The state after a token, or None if the mask forbids it."""
        return self._call(self._masker.advance, state, token)

    def is_finished(self, state: State) -> bool:
        """Whether the text is complete, and nothing can follow it."""
        return state.term is EPSILON

    def ending(self, state: State) -> bytes:
        """A short text that finishes the answer. `advance` accepts any tokens that spell it."""
        return state.ending.text()

    def fits(self, state: State, room: int) -> bool:
        """Whether `spell(ending(state))` has at most `room` tokens. Far from the limit, this is one comparison."""
        return state.ending.size <= room or self._call(self._fits, state, room)  # each of its bytes has a token

    def forced_text(self, state: State) -> bytes:
        """The bytes that every match starts with, up to `MAX_FORCED_BYTES` of them."""
        return self._calls.make((_forced_text, state.term), lambda: _forced_text(state.term))

    def is_prose(self, state: State) -> bool:
        """Whether a JSON string is open to any words here, unlike a label, a date or an id."""
        return self._calls.make((_is_prose, state.term), lambda: _is_prose(state.term))

    def prefixes(self, text: bytes) -> list[int]:
        """The tokens that spell a start of `text`, but not all of it."""
        return self._masker.root.along([text[:-1]])

    def spell(self, text: bytes) -> tuple[int, ...]:
        """The fewest tokens that spell a text, or none if it cannot be spelled."""
        return self._speller.of_text(text).tokens()

    def _call(self, method: Callable[[State, Any], T], state: State, argument: Any) -> T:
        key = (method.__name__, state.term, state.origin, state.offset, argument)
        return self._calls.make(key, lambda: method(state, argument))

    def _mask_within(self, state: State, room: int) -> bytes:
        return self._masker.mask_where(state, lambda after: self._fits(after, room))

    def _fits(self, state: State, room: int) -> bool:
        if state.ending.size > room * self._masker.walker.lexemes.longest:
            return False
        return state.ending.size <= room or self._speller.of_rope(state.ending).count <= room


@tabled
def _forced_text(term: Term) -> bytes:
    text = bytearray()
    while len(text) < MAX_FORCED_BYTES and not term.nullable:
        options = first_bytes(term)
        if len(options) != 1 or (term := derive(term, min(options))) is EMPTY:
            break
        text += bytes(options)
    return bytes(text)


@tabled
def _is_prose(term: Term) -> bool:
    if isinstance(term, Guarded):
        return _is_prose(term.looser())
    if isinstance(term, Spelled):
        return not isinstance(term.text, Words) and len(first_bytes(term)) >= MIN_PROSE_BYTES
    return any(_is_prose(head) for head, _ in fronts(term) if head is not term)
