"""Runs all tokens through an automaton at once, as the bits of big integers. This suits a wide state, such as the
inside of a string, where a trie would be walked almost whole.

Column c holds byte c of every token. The tokens in a state, ANDed with those whose byte is in an edge's set, are
those that take the edge. The automaton is run as an NFA: a token may be in several states, and `.*a.{30}` has 32.
"""

import functools
import itertools
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from minigen.automata.boolean import alternatives
from minigen.automata.edges import edges
from minigen.automata.spelling import Spelled, spelled
from minigen.automata.trie import SortedTokens, Span
from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.memo import meter, tabled
from minigen.core.terms import EMPTY, Term, options_of

SHORT = 12  # bytes; few tokens are longer
TO_DIGITS, TO_FLAGS = bytes.maketrans(b"\0\1", b"01"), bytes.maketrans(b"01", b"\0\1")

Key = TypeVar("Key", bound=Hashable)


class Columns:
    """A set of tokens is an integer. The long tokens have its lowest bits, the longest first, so that the later
    columns are small numbers. The others follow in the order of their ids, so that a set is quickly made a mask.
    """

    def __init__(self, texts: Sequence[bytes], tokens: SortedTokens) -> None:
        self.tokens = tokens
        self._long = sorted(
            (token for token, text in enumerate(texts) if len(text) > SHORT), key=lambda t: -len(texts[t])
        )
        by_bit = [texts[token] for token in self._long] + [b"" if len(text) > SHORT else text for text in texts]
        self._sorted_index = {token: index for index, token in enumerate(tokens.ids)}
        self._size = len(by_bit)
        self._has_byte: list[int] = []
        self._planes: list[list[int]] = []  # for each column and each of a byte's 8 bits, the tokens that have it set
        for start in range(0, max(map(len, texts)), SHORT):
            pieces = [text[start : start + SHORT] for text in by_bit if not start or len(text) > start]
            lengths, padded = bytes(map(len, pieces)), b"".join([piece.ljust(SHORT, b"\0") for piece in pieces])
            for column in range(SHORT):
                self._has_byte.append(_bits_where(lengths, [length > column for length in range(256)]))
                digits = padded[column::SHORT]
                self._planes.append([_bits_where(digits, [byte >> bit & 1 for byte in range(256)]) for bit in range(8)])
        self.everything = Cut(self, ((0, self._has_byte[0]),))
        self._at_least = functools.lru_cache(maxsize=96)(self._find_at_least)
        self._matching = functools.lru_cache(maxsize=96)(self._find_matching)

    def run(self, start: Term, cut: "Cut", label: Callable[[Term], Key | None]) -> tuple[dict[Key, int], "Cut"]:
        """The tokens that end inside a term, by their state's label, and those that go on past a match."""
        ends: dict[Key, int] = {}
        exits: dict[int, int] = {}
        entering = dict(cut.by_column)
        states: dict[Term, int] = {}
        for column, has_more in enumerate([*self._has_byte[1:], 0]):
            if column in entering:
                states[start] = states.get(start, 0) | entering.pop(column)
            elif not states and not entering:
                break
            following, states = self._advance(states, column), {}
            for state, tokens in following.items():
                meter.work(500)
                going_on = tokens & has_more
                if going_on != tokens and (key := label(state)) is not None:
                    ends[key] = ends.get(key, 0) | (tokens ^ going_on)
                if going_on:
                    states[state] = going_on
                    if state.nullable:
                        exits[column + 1] = exits.get(column + 1, 0) | going_on
        return ends, Cut(self, tuple(exits.items()))

    def _advance(self, states: dict[Term, int], column: int) -> dict[Term, int]:
        following: dict[Term, int] = {}
        for state, tokens in states.items():
            meter.work(2000)
            for symbols, target in _moves(state):
                if moved := tokens & self._matching(symbols)[column]:
                    following[target] = following[target] | moved if target in following else moved
        return following

    def _find_matching(self, symbols: Charset) -> list[int]:
        """For each column, the tokens whose byte there is in the set, so at or above an odd number of boundaries."""
        found = [0] * len(self._planes)
        for boundary in symbols:
            found = list(map(operator.xor, found, self._at_least(min(boundary, 256))))
        return found

    def _find_at_least(self, byte: int) -> list[int]:
        """For each column, compare every token's byte with this one, from the lowest bit up."""
        meter.work(30_000)
        found = []
        for tokens, planes in zip(self._has_byte, self._planes):
            for bit, plane in enumerate(planes):
                tokens = tokens & plane if byte >> bit & 1 else tokens | plane
            found.append(tokens if byte < 256 else 0)
        return found

    def flags(self, tokens: int) -> bytearray:
        """One byte for each token id: 1 if the token is in the set."""
        if not tokens:
            return bytearray(self._size - len(self._long))
        by_bit = f"{tokens:0{self._size}b}".encode().translate(TO_FLAGS)[::-1]
        flags = bytearray(by_bit[len(self._long) :])
        for token in itertools.compress(self._long, by_bit):
            flags[token] = 1
        return flags

    def bits(self, flags: bytes | bytearray) -> int:
        """The inverse of `flags`."""
        by_bit = bytes(map(flags.__getitem__, self._long)) + flags
        return int(by_bit.translate(TO_DIGITS)[::-1], 2) & self._has_byte[0]

    def token_at(self, bit: int) -> int:
        return self._long[bit] if bit < len(self._long) else bit - len(self._long)

    def cut_of(self, spans: Iterable[Span]) -> "Cut":
        flags: dict[int, bytearray] = {}
        for start, stop, depth in spans:
            meter.work(100 + 5 * (stop - start))
            if depth not in flags:
                flags[depth] = bytearray(self._size - len(self._long))
            for token in self.tokens.ids[start:stop]:
                flags[depth][token] = 1
        reaching = [depth for depth in sorted(flags) if depth < len(self._has_byte)]
        return Cut(self, tuple((depth, self.bits(flags[depth]) & self._has_byte[depth]) for depth in reaching))

    def spans_of(self, tokens: int, column: int) -> Iterator[Span]:
        for found in re.finditer("1", f"{tokens:b}"[::-1]):
            index = self._sorted_index[self.token_at(found.start())]
            yield index, index + 1, column


@dataclass(frozen=True)
class Cut:
    """Sets of tokens, each with the column at which its unread part starts. As spans, they are listed on demand."""

    columns: Columns
    by_column: tuple[tuple[int, int], ...]

    def __iter__(self) -> Iterator[Span]:
        for column, tokens in self.by_column:
            yield from self.columns.spans_of(tokens, column)

    def size(self) -> int:
        return sum(tokens.bit_count() for _, tokens in self.by_column)

    def only(self, tokens: int) -> "Cut":
        kept = [(column, members & tokens) for column, members in self.by_column]
        return Cut(self.columns, tuple((column, members) for column, members in kept if members))


def _bits_where(values: bytes, is_set: Sequence[int]) -> int:
    """An integer whose bit i says whether `is_set[values[i]]`."""
    return int(values.translate(bytes(is_set).translate(TO_DIGITS))[::-1], 2)


def branches(state: Term) -> list[Term]:
    """The NFA's states within one state of the DFA."""
    found: list[Term] = []
    for option in options_of(state):
        if isinstance(option, Spelled):
            found += [spelled(text, option.style) for text in alternatives(option.text) if text is not EMPTY]
        else:
            found.append(option)
    return found


@tabled
def _moves(state: Term) -> tuple[tuple[Charset, Term], ...]:
    targets: dict[Term, list[Charset]] = {}
    for symbols, target in edges(state):
        for branch in branches(target):
            targets.setdefault(branch, []).append(symbols)
    return tuple((charset.union(*symbols), target) for target, symbols in targets.items())
