"""Two views of a vocabulary, for running all of its tokens through a DFA without looking at each.

A `Trie` suits a narrow state, such as the inside of a key: the walk touches a few dozen nodes. `Columns` suits a
wide one, such as the inside of a string: all tokens advance together, one byte at a time, as bits of big integers.
"""

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import mlx.core as mx

from minigen.constraint import charset
from minigen.constraint.charset import Charset
from minigen.constraint.terms import Term, edges

Span = tuple[int, int, int]  # (start, stop, depth): tokens in sorted order that share their first `depth` bytes


class SortedTokens:
    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.ids = sorted((token for token, text in enumerate(tokens) if text), key=tokens.__getitem__)
        self.texts = [tokens[token] for token in self.ids]


class Trie:
    """Tokens, or the unread ends of tokens, by next byte. A node is opened when it is first visited."""

    def __init__(self, tokens: SortedTokens, spans: Callable[[], Iterable[Span]]) -> None:
        self.tokens, self.spans = tokens, spans

    @functools.cached_property
    def ended(self) -> list[int]:
        """The tokens that have no bytes left."""
        ids, texts = self.tokens.ids, self.tokens.texts
        return [
            ids[index]
            for start, stop, depth in self.spans()
            for index in range(start, bisect.bisect_right(texts, texts[start][:depth], start, stop))
        ]

    @functools.cached_property
    def children(self) -> dict[int, "Trie"]:
        texts = self.tokens.texts
        groups: dict[int, list[Span]] = {}
        for start, stop, depth in self.spans():
            start = bisect.bisect_right(texts, texts[start][:depth], start, stop)
            while start < stop:
                byte = texts[start][depth]
                end = bisect.bisect_right(texts, byte, start, stop, key=operator.itemgetter(depth))
                groups.setdefault(byte, []).append((start, end, depth + 1))
                start = end
        return {byte: Trie(self.tokens, spans.copy) for byte, spans in groups.items()}

    def everything(self) -> list[int]:
        return [token for start, stop, _ in self.spans() for token in self.tokens.ids[start:stop]]


class Columns:
    """Sets of tokens as integers. Bit i is the i-th longest token, so the sets shrink as the columns go on."""

    def __init__(self, tokens: SortedTokens, size: int) -> None:
        lengths = list(map(len, tokens.texts))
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

    def run(self, start: Term) -> tuple[dict[Term, int], list[tuple[int, int]]]:
        """The tokens that end in each state, and by column, those that go on past an accepting state."""
        ends: dict[Term, int] = {}
        exits = []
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
                        exits.append((column + 1, going_on))
        return ends, exits

    def indices(self, tokens: int) -> Iterator[int]:
        """The members of a set, as places in sorted order."""
        return itertools.compress(self.order, _unpack(tokens, len(self.order)))

    def flags(self, tokens: int) -> bytes:
        """One byte for each token id: 1 if the token is in the set."""
        unpacked = as_mask(_unpack(tokens, len(self.order) + 1))
        return bytes(mx.take(unpacked, self._gather, stream=mx.cpu))

    def _find_below(self, limit: int) -> list[int]:
        digits = b"1" * limit + b"0" * (256 - limit)
        return [int(column.translate(digits), 2) for column in self._columns]

    def _find_matching(self, symbols: Charset) -> list[int]:
        """For each column, the tokens whose byte there is in the set."""
        found = [0] * len(self._columns)
        for start, stop in charset.ranges(symbols):
            found = [bits | (low ^ high) for bits, low, high in zip(found, self._below(start), self._below(stop))]
        return found


def as_mask(flags: bytes | bytearray) -> mx.array:
    """From a buffer this is one copy; from a list it would take hundreds of times as long."""
    return mx.array(memoryview(flags).cast("?"))  # type: ignore[arg-type]


def _unpack(bits: int, count: int) -> bytes:
    return f"{bits:0{count}b}".encode().translate(bytes.maketrans(b"01", b"\0\1"))[::-1]
