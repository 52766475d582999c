"""The guide of one running request: all that the engine and its policies may ask about a constraint."""

import functools

from minigen.automata.cache import memo
from minigen.automata.distinct import Distinct
from minigen.automata.masks import masker_for
from minigen.automata.spelling import Spelled
from minigen.automata.terms import EMPTY, EPSILON, Cat, Or, Term, Words, derive
from minigen.automata.walks import first_bytes
from minigen.core.vocabulary import Vocabulary
from minigen.errors import ConstraintError

MAX_FORCED_BYTES = 64

State = Term


class NotReady(Exception):
    """A call needs more time than one step may give it. Make the same call again once `ready` returns True."""


class JobGuide:
    """A mask has one byte for each token: 1 if it is allowed. Any method that takes a state may raise `NotReady`."""

    def __init__(self, term: Term, vocabulary: Vocabulary) -> None:
        self.start = term
        self._masker = masker_for(vocabulary)
        self.spell = functools.lru_cache(maxsize=64)(self._spell)
        if not self._masker.endings.of(term):
            raise ConstraintError("every match needs a byte that this vocabulary has no token for")

    def ready(self) -> bool:
        """Give the call that raised `NotReady` some more time. Returns whether no call is left unfinished."""
        return True

    def close(self) -> None:
        """Abandon any unfinished call."""

    def needed(self) -> int:
        """The tokens that the known ending of `start` takes. This never raises `NotReady`."""
        return len(self.spell(self.ending(self.start)))

    def mask(self, state: State) -> bytes:
        return bytes(self._masker.mask(state))

    def mask_with_repeats(self, state: State) -> bytes:
        """The mask, and also the tokens that `advance` refuses only because a distinct value would repeat."""
        return bytes(self._masker.mask(state, with_repeats=True))

    def mask_within(self, state: State, room: int) -> bytes:
        """The mask, less the tokens after which `room` more could not finish. It may err either way, but rarely."""
        return bytes(self._masker.mask_where(state, lambda after: self.fits(after, room)))

    def advance(self, state: State, token: int) -> State | None:
        """The state after a token, or None if the mask forbids it."""
        following = self._masker.advance(state, token)
        return None if following is EMPTY else following

    def is_finished(self, state: State) -> bool:
        """Whether the text is complete, and nothing can follow it."""
        return state is EPSILON

    def ending(self, state: State) -> bytes:
        """A short text that finishes the answer. `advance` accepts any tokens that spell it."""
        ending = self._masker.endings.of(state)
        assert ending
        return ending.text()

    def fits(self, state: State, room: int) -> bool:
        """Whether `spell(ending(state))` has at most `room` tokens. Far from the limit, this is one comparison."""
        ending = self._masker.endings.of(state)
        if ending is None or ending.size > room * self._masker.walker.longest:
            return False
        return ending.size <= room or len(self.spell(ending.text())) <= room  # each of its bytes has a token

    def forced_text(self, state: State) -> bytes:
        """The bytes that every match starts with, up to `MAX_FORCED_BYTES` of them."""
        text = bytearray()
        while len(text) < MAX_FORCED_BYTES and not state.nullable:
            options = first_bytes(state)
            if len(options) != 1 or (state := derive(state, min(options))) is EMPTY:
                break
            text += bytes(options)
        return bytes(text)

    def is_prose(self, state: State) -> bool:
        """Whether a JSON string is open to any words here, unlike a label, a date or an id."""
        return _is_prose(state)

    def prefixes(self, text: bytes) -> list[int]:
        """The tokens that spell a start of `text`, but not all of it."""
        node, found = self._masker.walker.root, list[int]()
        for byte in text[:-1]:
            if byte not in node.children:
                break
            node = node.children[byte]
            found += node.ended
        return found

    def _spell(self, text: bytes) -> tuple[int, ...]:
        """The fewest tokens that spell a text, or none if it cannot be spelled."""
        walker = self._masker.walker
        best = {len(text): (0, 0, 0)}  # start -> (tokens from there on, the first of them, where that ends)
        for start in reversed(range(len(text))):
            node = walker.root
            for end, byte in enumerate(text[start : start + walker.longest], start + 1):
                if byte not in node.children:
                    break
                node = node.children[byte]
                if node.ended and end in best and (start not in best or best[end][0] < best[start][0]):
                    best[start] = (best[end][0] + 1, node.ended[-1], end)  # a SentencePiece word over its byte token
        tokens, at = [], 0
        while at in best and at < len(text):
            _, token, at = best[at]
            tokens.append(token)
        return tuple(tokens)


@memo
def _is_prose(state: Term) -> bool:
    if isinstance(state, Or):
        return any(map(_is_prose, state.parts))
    if isinstance(state, Cat | Distinct):
        return _is_prose(state.head if isinstance(state, Cat) else state.value)
    return isinstance(state, Spelled) and not isinstance(state.text, Words) and len(first_bytes(state)) >= 26
