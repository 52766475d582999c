"""The guide: all that the engine and its policies may ask about a constraint.

A state carries a known completion beside its term, and a token that follows that completion is always allowed and
inherits the rest of it. So an answer that has begun can always be finished, whichever searches give up along the way.
"""

import math
from typing import NoReturn, Self

from minigen.automata.completions import ANY_BYTES
from minigen.automata.describe import remaining
from minigen.automata.encoding import Encoded
from minigen.automata.lazy import Lazy, expansion
from minigen.automata.limits import within_build_limit
from minigen.automata.parts import parts_of
from minigen.automata.texts import NO_TEXT, Text, text_of
from minigen.core.charset import Charset, ranges
from minigen.core.errors import ConstraintError
from minigen.core.job import BaseGuide
from minigen.core.memo import memo
from minigen.core.terms import (
    EMPTY,
    EPSILON,
    Chars,
    Compound,
    Repeat,
    Term,
    Words,
    derive,
    derive_all,
    first_sets,
    linear_form,
)
from minigen.core.vocabulary import Vocabulary
from minigen.masks.lexemes import WIDE_BYTES
from minigen.masks.masks import VocabularyIndex, index_of, set_flags
from minigen.masks.trie import first_bytes
from minigen.masks.walks import Stateful

MAX_JUMP_BYTES = 64
MIN_FREE_BYTES = 26
# The search for the fewest tokens is tried only on a finite set of texts within these limits.
MAX_EXACT_BYTES, MAX_EXACT_PARTS, MAX_EXACT_STATES = 512, 300, 4000
MAX_EXACT_SPREAD = 8  # between the counts of a repeat, unless it repeats one character, as an indent does
MAX_EXACT_WIDTH = 1024  # 8 free characters take a second with Llama 3's vocabulary, and 17 take 30
# Among distinct values each token takes a search of its own to judge, which came to minutes for 200 strings. With more
# than this still to write and no token to spare, only the known completion is offered.
MAX_STATEFUL_BYTES = 100


class State:
    """An immutable place in a constraint."""

    __slots__ = ("term", "completion")

    def __init__(self, term: Term, completion: Text) -> None:
        self.term, self.completion = term, completion

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and self.term is other.term

    def __hash__(self) -> int:
        return hash(self.term)

    def __str__(self) -> str:
        return str(self.term)

    def __repr__(self) -> str:
        return f"<State {remaining(self.term, 80)}>"

    def __deepcopy__(self, _: object = None) -> Self:
        return self  # terms are compared with `is`, so a second object for one would give wrong answers

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError("a guide's state cannot be pickled; keep its tokens, and advance by them again")


FINISHED = State(EPSILON, NO_TEXT)


class TokenGuide(BaseGuide):
    """A mask has one byte for each token: 1 if it is allowed. `room` is a number of tokens, without the end token."""

    start: State

    def __init__(self, term: Term, vocabulary: Vocabulary) -> None:
        self.index = index = index_of(vocabulary)
        if index.completer is ANY_BYTES:  # the constraint has made this search already
            completion = ANY_BYTES.of(term)
        else:
            completion = within_build_limit(lambda: index.completer.of(term), "the constraint")
        if not completion:
            raise ConstraintError("every match needs a byte that this vocabulary has no token for")
        self.start = State(term, completion)

    def mask(self, state: State, with_duplicates: bool = False) -> bytes:
        """`with_duplicates` adds the tokens that `advance` refuses only because a distinct value would repeat."""
        mask = self.index.mask(state.term, with_duplicates)
        toward_the_end = self.index.root.along(state.completion.pieces())
        if all(map(mask.__getitem__, toward_the_end)):
            return mask
        return bytes(set_flags(bytearray(mask), toward_the_end, True))

    def advance(self, state: State, token: int) -> State | None:
        if token in self.index.eos_ids:
            return FINISHED if state.term.nullable else None
        text = self.index.texts[token] if 0 <= token < len(self.index.texts) else b""
        term = derive_all(state.term, text) if text else EMPTY
        if term is EMPTY:
            return None
        if not term.nullable and state.completion.starts_with(text):
            return State(term, state.completion.without_first(len(text)))
        completion = self.index.completer.of(term)
        return State(term, completion) if completion else None

    def is_finished(self, state: State) -> bool:
        return state.term is EPSILON

    # The budget

    def fits(self, state: State, room: int) -> bool:
        """Whether the known completion does. Far from the limit, this is one comparison."""
        size = state.completion.size
        if size <= room:  # each of its bytes has a token
            return True
        return size <= room * self.index.longest and self.index.fewest.of_completion(state.completion).count <= room

    def within(self, state: State, room: int) -> State | None:
        """The same place with a completion that fits, or None if none is known."""
        if self.fits(state, room):
            return state
        cheapest = self._cheapest(state) if room > 0 else state
        return cheapest if self.fits(cheapest, room) else None

    def mask_within(self, state: State, room: int) -> bytes:
        """The mask, less each token after which the answer could not finish `within` that many more."""

        def leaves_room(token: int) -> bool:
            following = self.advance(state, token)
            return following is not None and self.within(following, room) is not None

        apart = set(self.index.root.along(state.completion.pieces()))
        if state.completion.size > MAX_STATEFUL_BYTES and not self.fits(state, room) and _is_stateful(state.term):
            return bytes(set_flags(bytearray(len(self.index.texts)), filter(leaves_room, apart), True))
        mask = bytearray(self.mask(state))
        classes, context_dependent = self.index.token_classes(state.term, room)
        apart.update(filter(mask.__getitem__, context_dependent))
        for tokens in classes:
            typical = next((token for token in tokens if mask[token] and token not in apart), None)
            if typical is not None and not leaves_room(typical):
                set_flags(mask, tokens, False)
        for token in apart:
            mask[token] = leaves_room(token)
        return bytes(mask)

    def needed(self, room: int) -> str:
        """In words, the tokens that an answer takes. A count that is far past the room is not worth its time."""
        fewest = math.ceil(self.start.completion.size / self.index.longest)
        if fewest > max(room, MAX_EXACT_BYTES):
            return f"at least {fewest} tokens"
        return f"{self.cost(self._cheapest(self.start))} tokens"

    def cost(self, state: State) -> int:
        return self.index.fewest.of_completion(state.completion).count

    def _cheapest(self, state: State) -> State:
        """The known completion is short in bytes. Among "n/a" and "positive", the longer may take fewer tokens."""
        found = _fewest_tokens_search(self.index, state.term) if _is_small(state.term) else None
        return State(state.term, found) if found else state

    # What may come next

    def completion(self, state: State) -> bytes:
        """A short text that finishes the answer. `advance` accepts any tokens that write it."""
        return state.completion.text()

    def jump_forward_text(self, state: State) -> bytes:
        """The bytes that every match starts with, up to `MAX_JUMP_BYTES` of them."""
        return _jump_forward_text(state.term)

    def is_free_string(self, state: State, text: bytes) -> bool:
        """Whether a JSON string is open to any words after this text, unlike a label, a date or an id."""
        return _is_free_string(derive_all(state.term, text))

    def prefixes(self, text: bytes) -> list[int]:
        """The tokens that write a start of `text`, but not all of it."""
        return self.index.root.along([text[:-1]])

    def fewest_tokens(self, text: bytes) -> tuple[int, ...]:
        """None at all if the text cannot be written."""
        return self.index.fewest.of_text(text).tokens()


@memo
def _fewest_tokens_search(index: VocabularyIndex, start: Term) -> Text | None:
    """Breadth first, a token at a time."""
    written = {start: b""}
    waiting = [start]
    for term in waiting:
        for text, following in _moves(index, term):
            if following.nullable:
                return text_of(written[term] + text)
            if following not in written:
                written[following] = written[term] + text
                waiting.append(following)
        del waiting[MAX_EXACT_STATES:]
    return None


@memo
def _moves(index: VocabularyIndex, term: Term) -> list[tuple[bytes, Term]]:
    texts = [index.texts[tokens[0]] for tokens in index.token_classes(term)[0]]
    return [(text, derive_all(term, text)) for text in texts]


@memo
def _is_small(term: Term) -> bool:
    """Whether a term is a finite set of texts, with no open-ended string or number. One that recurses is too large."""
    parts = [term]
    for part in parts:
        if len(parts) > MAX_EXACT_PARTS or part.min_length > MAX_EXACT_BYTES or _is_open_ended(part):
            return False
        if isinstance(part, Lazy):
            if part.min_parts > MAX_EXACT_PARTS:
                return False
            parts.append(part.text if isinstance(part, Encoded) else expansion(part))
        elif isinstance(part, Compound | Repeat):
            parts += [inner for inner in parts_of(part) if not isinstance(inner, Chars | Words)]
        elif not isinstance(part, Chars | Words) and part is not EMPTY:
            return False
    return sum(_width(part.text) for part in parts if isinstance(part, Encoded)) <= MAX_EXACT_WIDTH


def _width(text: Term) -> float:
    """The sizes of the wide classes in a finite set of texts, each counted up to 128. [a-z]{3} has a width of 78."""
    if isinstance(text, Chars):
        return min(_count(text.symbols), 128) if _count(text.symbols) >= WIDE_BYTES else 0
    return sum(map(_width, parts_of(text))) * (text.high if isinstance(text, Repeat) else 1)


def _is_stateful(term: Term) -> bool:
    """Whether a distinct value has begun, or comes next."""
    if isinstance(term, Lazy) and not isinstance(term, Encoded):
        return _is_stateful(expansion(term))
    return isinstance(term, Stateful) or any(_is_stateful(head) for head, _ in linear_form(term) if head is not term)


def _count(symbols: Charset) -> int:
    return sum(stop - start for start, stop in ranges(symbols))


def _is_open_ended(term: Term) -> bool:
    if not isinstance(term, Repeat):
        return False
    is_padding = sum(map(_count, first_sets(term))) == 1
    return term.high == math.inf or (term.high - term.low > MAX_EXACT_SPREAD and not is_padding)


@memo
def _jump_forward_text(term: Term) -> bytes:
    text = bytearray()
    while len(text) < MAX_JUMP_BYTES and not term.nullable:
        options = first_bytes(term)
        if len(options) != 1 or (term := derive(term, min(options))) is EMPTY:
            break
        text += bytes(options)
    return bytes(text)


@memo
def _is_free_string(term: Term) -> bool:
    if isinstance(term, Stateful):
        return _is_free_string(term.superset())
    if isinstance(term, Encoded):
        return not isinstance(term.text, Words) and len(first_bytes(term)) >= MIN_FREE_BYTES
    return any(_is_free_string(head) for head, _ in linear_form(term) if head is not term)
