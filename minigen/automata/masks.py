"""From a state to its mask, and from a state and a token to the next state.

A state carries a known ending beside its term, and a token that follows that ending is always allowed and inherits
the rest of it. So an answer that has begun can always be finished, whichever searches give up along the way.
"""

import functools
import math
import operator
import re
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn, Self

from minigen.automata.boolean import as_length, length
from minigen.automata.endings import ANY_BYTES, Endings
from minigen.automata.lexemes import Block
from minigen.automata.limits import Recent, within_build_limit
from minigen.automata.ropes import NO_TEXT, Rope
from minigen.automata.spelling import QUOTE, Spelled, Style, spelled
from minigen.automata.walks import Walker
from minigen.core.memo import allowance, memo, meter
from minigen.core.terms import ANYTHING, EMPTY, EPSILON, Cat, Or, Repeat, Term, cat, derive, head_and_tail
from minigen.core.vocabulary import Vocabulary
from minigen.errors import ConstraintError

MASK_CACHE_BYTES = 16 << 20
NOT_PLAIN = re.compile(r'[\x00-\x1f"\\\ufffd]')  # escapes, and what stands for half a character


class State:
    """An immutable place in a constraint. `ending` is that of the term `origin`, less its first `offset` bytes."""

    __slots__ = ("term", "ending", "origin", "offset")

    def __init__(self, term: Term, ending: Rope, origin: Term, offset: int = 0) -> None:
        self.term, self.ending, self.origin, self.offset = term, ending, origin, offset

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and self.term is other.term

    def __hash__(self) -> int:
        return hash(self.term)

    def __str__(self) -> str:
        return str(self.term)

    def __deepcopy__(self, _: object = None) -> Self:
        return self  # terms are compared with `is`, so a second object for one would give wrong answers

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError("a guide's state cannot be pickled; keep its tokens, and advance by them again")


FINISHED = State(EPSILON, NO_TEXT, EPSILON)


class Recipe(NamedTuple):
    """What a mask is made of. Many states have the same recipe, and share their mask."""

    blocks: frozenset[Block]
    banned: frozenset[int]
    complete: bool


class Masker:
    """The masks of one vocabulary: a byte for each token, 1 if it is allowed. Get it from `masker_for`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.texts, self.eos_ids = vocabulary.tokens, vocabulary.eos_ids
        alphabet = frozenset(text[0] for text in self.texts if len(text) == 1)
        self.endings = ANY_BYTES if len(alphabet) == 256 else _endings_for(alphabet)
        self.walker = Walker(self.texts, self.endings)
        self.root, self.columns = self.walker.lexemes.root, self.walker.lexemes.columns
        self._masks: Recent[bytes] = Recent(MASK_CACHE_BYTES)
        self._bases: Recent[bytes] = Recent(MASK_CACHE_BYTES)  # what masks start from: their large blocks

    def start(self, term: Term) -> State:
        ending = self.endings.of(term) if self.endings is ANY_BYTES else self._search_again(term)
        if not ending:
            raise ConstraintError("every match needs a byte that this vocabulary has no token for")
        return State(term, ending, term)

    def _search_again(self, term: Term) -> Rope | None:
        return within_build_limit(lambda: self.endings.of(term), "the constraint")

    def advance(self, state: State, token: int) -> State | None:
        """The state after a token, or None if the mask forbids it."""
        if token in self.eos_ids:
            return FINISHED if state.term.nullable else None
        text = self.texts[token] if 0 <= token < len(self.texts) else b""
        term = (_counted_down(state.term, text) or follow_quickly(state.term, text)) if text else EMPTY
        if term is EMPTY:
            return None
        if not term.nullable and state.ending.starts_with(text):
            return State(term, state.ending.without_first(len(text)), state.origin, state.offset + len(text))
        ending = self.endings.of(term)
        return State(term, ending, term) if ending else None

    def mask(self, state: State, with_repeats: bool = False) -> bytes:
        """`with_repeats` leaves the suspects unchecked."""
        recipe = self._recipe(self._with_far_limits_cut(state.term), with_repeats)
        mask = self._masks.get(recipe) or self._masks.put(recipe, self._build(*recipe), len(self.texts))
        toward_ending = self.root.along(state.ending.pieces())
        if all(map(mask.__getitem__, toward_ending)):
            return mask
        return bytes(_set(bytearray(mask), toward_ending, 1))

    def mask_where(self, state: State, accept: Callable[[State], bool]) -> bytes:
        """The mask, less the tokens whose next state `accept` turns down. One token stands for a group of its like."""

        def passes(token: int) -> bool:
            meter.work(1000)
            following = self.advance(state, token)
            return following is not None and accept(following)

        blocks, banned, complete = self._recipe(state.term, False)
        bits = 0
        for block in blocks:
            judged = 0
            for _, group in sorted(block.groups.items(), key=lambda item: item[0].size):
                group &= ~judged  # a token that is in several groups belongs to its best
                judged |= group
                if group and passes(self.columns.token_at(group.bit_length() - 1)):
                    bits |= group
        flags = _set(self.columns.flags(bits), banned, 0)
        lists = [[token for token in ids if token not in banned] for block in blocks for ids in block.lists]
        for ids in lists:
            _set(flags, ids if ids and passes(max(ids)) else (), 1)
        for token in self.root.along(state.ending.pieces()):
            flags[token] = passes(token)
        return bytes(_set(flags, self.eos_ids, complete))

    def _with_far_limits_cut(self, term: Term) -> Term:
        """No token reaches a distant limit on a string's length, so all such states can share one mask."""
        reach = self.walker.lexemes.longest + 1
        string = _free_string(term)
        if not string or string.limit.high < reach or (string.limit.low <= reach and string.limit.high == math.inf):
            return term
        return string.within(min(string.limit.low, reach), math.inf)

    @memo
    def _recipe(self, term: Term, with_repeats: bool) -> Recipe:
        blocks, _, suspects = self.walker.walk(term, self.root)
        if with_repeats or not suspects:
            return Recipe(blocks, frozenset(), term.nullable)
        offered = set(filter(self._large_flags(blocks).__getitem__, suspects))
        offered.update(*[suspects.intersection(block.ids) for block in blocks])
        banned = [token for token in offered if not self.endings.of(follow_quickly(term, self.texts[token]))]
        allowance.spend(40 * len(banned))
        return Recipe(blocks, frozenset(banned), term.nullable)

    def _build(self, blocks: frozenset[Block], banned: frozenset[int], complete: bool) -> bytes:
        flags = bytearray(self._large_flags(blocks))
        for block in blocks:
            _set(flags, () if block.is_large else block.ids, 1)
        return bytes(_set(_set(flags, banned, 0), self.eos_ids, complete))

    def _large_flags(self, blocks: frozenset[Block]) -> bytes:
        large = frozenset([block for block in blocks if block.is_large])
        return self._bases.get(large) or self._bases.put(large, self._build_large(large), len(self.texts))

    def _build_large(self, blocks: frozenset[Block]) -> bytes:
        meter.work(len(self.texts))
        flags = self.columns.flags(functools.reduce(operator.or_, [block.bits for block in blocks], 0))
        return bytes(_set(flags, [token for block in blocks for token in block.ids], 1))


def _set(flags: bytearray, tokens: Iterable[int], value: int) -> bytearray:
    for token in tokens:
        flags[token] = value
    return flags


class FreeString(NamedTuple):
    """A state inside a string that is limited only in length, which is where answers spend most of their tokens."""

    limit: Repeat
    style: Style
    tail: Term

    def within(self, low: int, high: float) -> Term:
        return cat(spelled(length(low, high), self.style), self.tail)


def _free_string(term: Term) -> FreeString | None:
    head, tail = head_and_tail(term)
    if isinstance(head, Spelled) and head.closer is QUOTE and (limit := as_length(head.text)):
        return FreeString(limit, head.style, tail)
    return None


def _counted_down(term: Term, text: bytes) -> Term | None:
    """Plain letters in a free string only change its counters, so they need no state each."""
    string = _free_string(term)
    letters = text.decode(errors="replace") if string else ""
    if not string or NOT_PLAIN.search(letters):
        return None
    if string.limit is ANYTHING:
        return term
    return string.within(max(string.limit.low - len(letters), 0), string.limit.high - len(letters))


def follow_quickly(term: Term, text: bytes) -> Term:
    """Like `follow`. While the bytes stay within the top of a stack the rest is set aside, which saves new states."""
    tail: Term = EPSILON
    for byte in text:
        if term.nullable:
            term, tail = cat(term, tail), EPSILON
        if tail is EPSILON and isinstance(term, Cat):
            head = term.head
            if not head.nullable and not (isinstance(head, Or) and head.is_nested):
                tail, term = term.tail, head
        term = derive(term, byte)
    return cat(term, tail)


_endings_for = functools.lru_cache(maxsize=8)(Endings)
_maskers: "weakref.WeakKeyDictionary[Vocabulary, Masker]" = weakref.WeakKeyDictionary()


def masker_for(vocabulary: Vocabulary) -> Masker:
    if vocabulary not in _maskers:
        _maskers[vocabulary] = Masker(vocabulary)
    return _maskers[vocabulary]
