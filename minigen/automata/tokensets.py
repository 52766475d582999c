"""Two views of a vocabulary, for running all of its tokens through a DFA without looking at each.

A `Trie` suits a narrow state, such as the inside of a key: the walk touches a few dozen nodes. `Columns` suits a
wide one, such as the inside of a string: all tokens advance together, one byte at a time, as bits of big integers.
"""

import bisect
import functools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from minigen.automata import charset
from minigen.automata.charset import Charset
from minigen.automata.terms import Term, edges

Span = tuple[int, int, int]  # (start, stop, depth): tokens in sorted order that share their first `depth` bytes


class SortedTokens:
    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.ids = sorted((token for token, text in enumerate(tokens) if text), key=tokens.__getitem__)
        self.texts = [tokens[token] for token in self.ids]


class Trie:
    """Tokens, or the unread ends of tokens, by next byte. A node is opened when it is first visited."""

    __slots__ = ("tokens", "spans", "ended", "children")
    ended: tuple[int, ...]  # the tokens that have no bytes left
    children: dict[int, "Trie"]

    def __init__(self, tokens: SortedTokens, spans: Iterable[Span]) -> None:
        self.tokens, self.spans = tokens, spans

    def __getattr__(self, name: str) -> Any:
        """Python comes here only while `ended` and `children` are still unset."""
        ids, texts = self.tokens.ids, self.tokens.texts
        ended: list[int] = []
        groups: dict[int, list[Span]] = {}
        for start, stop, depth in self.spans:
            while start < stop and len(texts[start]) == depth:
                ended.append(ids[start])
                start += 1
            while start < stop:
                byte = texts[start][depth]
                end = bisect.bisect_right(texts, byte, start, stop, key=operator.itemgetter(depth))
                groups.setdefault(byte, []).append((start, end, depth + 1))
                start = end
        self.ended = tuple(ended)
        self.children = {byte: Trie(self.tokens, tuple(spans)) for byte, spans in groups.items()}
        return object.__getattribute__(self, name)

    def everything(self) -> list[int]:
        return [token for start, stop, _ in self.spans for token in self.tokens.ids[start:stop]]


class Columns:
    """Sets of tokens as integers. Bit i is the i-th longest token, so the sets shrink as the columns go on."""

    def __init__(self, tokens: SortedTokens, size: int) -> None:
        self._ids, lengths = tokens.ids, list(map(len, tokens.texts))
        self.order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)  # bit -> sorted index
        bit_of_token = [len(lengths)] * size  # a token without text gets a bit that is never set
        for bit, index in enumerate(self.order):
            bit_of_token[tokens.ids[index]] = bit
        self._gather = mx.array(bit_of_token, mx.int32)
        texts = [tokens.texts[index] for index in self.order]
        self._columns: list[bytes] = []  # byte c of every token that has one, highest bit first
        while texts:
            self._columns.append(bytes(map(operator.itemgetter(len(self._columns)), reversed(texts))))
            while texts and len(texts[-1]) == len(self._columns):
                texts.pop()
        self._has_byte = [(1 << len(column)) - 1 for column in self._columns] + [0]
        self._below = functools.cache(self._find_below)
        self._matching = functools.lru_cache(maxsize=256)(self._find_matching)

    def run(self, start: Term) -> tuple[dict[Term, int], "Exits"]:
        """The tokens that end in each state, and those that go on past an accepting state."""
        ends: dict[Term, int] = {}
        exits: dict[int, int] = {}
        states = {start: self._has_byte[0]}
        for column, has_more in enumerate(self._has_byte[1:]):
            following: dict[Term, int] = {}
            for state, tokens in states.items():
                for symbols, target in edges(state):
                    if moved := tokens & self._matching(symbols)[column]:
                        following[target] = following[target] | moved if target in following else moved
            states = {}
            for state, tokens in following.items():
                going_on = tokens & has_more
                if going_on != tokens:
                    ends[state] = ends.get(state, 0) | (tokens ^ going_on)
                if going_on:
                    states[state] = going_on
                    if state.nullable:
                        exits[column + 1] = exits.get(column + 1, 0) | going_on
        return ends, Exits(self, tuple(exits.items()))

    def shortest(self, tokens: int) -> int:
        """The id of a shortest token in a set."""
        return self._ids[self.order[tokens.bit_length() - 1]]

    def flags(self, tokens: int) -> bytes:
        """One byte for each token id: 1 if the token is in the set."""
        unpacked = as_mask(_unpack(tokens, len(self.order) + 1))
        return bytes(mx.take_along_axis(unpacked, self._gather, axis=0, stream=mx.cpu))

    def _find_below(self, limit: int) -> list[int]:
        digits = b"1" * limit + b"0" * (256 - limit)
        return [int(column.translate(digits), 2) for column in self._columns]

    def _find_matching(self, symbols: Charset) -> list[int]:
        """For each column, the tokens whose byte there is in the set."""
        found = [0] * len(self._columns)
        for start, stop in charset.ranges(symbols):
            found = [bits | (low ^ high) for bits, low, high in zip(found, self._below(start), self._below(stop))]
        return found


@dataclass(frozen=True)
class Exits:
    """Sets of tokens, each with the column at which they leave a lexeme. As spans, they are listed only on demand."""

    columns: Columns
    by_column: tuple[tuple[int, int], ...]

    def __iter__(self) -> Iterator[Span]:
        for column, tokens in self.by_column:
            for found in re.finditer(b"\1", _unpack(tokens, 0)):
                index = self.columns.order[found.start()]
                yield index, index + 1, column


def as_mask(flags: bytes | bytearray) -> mx.array:
    """From a buffer this is one copy; from a list it would take hundreds of times as long."""
    return mx.array(memoryview(flags).cast("?"))  # type: ignore[arg-type]


def _unpack(bits: int, count: int) -> bytes:
    return f"{bits:0{count}b}".encode().translate(bytes.maketrans(b"01", b"\0\1"))[::-1]
