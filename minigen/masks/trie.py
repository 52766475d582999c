"""Tokens by their next byte. A narrow state, such as the inside of a key, touches only a few dozen of its nodes."""

import bisect
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.memo import memo
from minigen.core.terms import EMPTY, Term, derive, first_sets

LARGE_SHARE = 1 / 32  # of the vocabulary

TokenRange = tuple[int, int, int]  # (start, stop, depth): tokens in sorted order that share their first `depth` bytes


class SortedTokens:
    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.ids = tuple(sorted((token for token, text in enumerate(tokens) if text), key=tokens.__getitem__))
        self.texts = tuple(tokens[token] for token in self.ids)


class Trie:
    """Tokens, or the unread ends of tokens. A node is opened when it is first visited."""

    __slots__ = ("tokens", "ranges", "is_large", "ended", "children")
    ended: tuple[int, ...]  # the tokens that have no bytes left
    children: dict[int, "Trie"]

    def __init__(self, tokens: SortedTokens, ranges: Sequence[TokenRange]) -> None:
        self.tokens, self.ranges = tokens, ranges
        self.is_large = len(ranges) == 1 and ranges[0][1] - ranges[0][0] > LARGE_SHARE * len(tokens.ids)

    def __getattr__(self, name: str) -> Any:
        """Python comes here only while `ended` and `children` are still unset."""
        ids, texts = self.tokens.ids, self.tokens.texts
        ended: list[int] = []
        groups: dict[int, list[TokenRange]] = {}
        for start, stop, depth in self.ranges:
            while start < stop and len(texts[start]) == depth:
                ended.append(ids[start])
                start += 1
            while start < stop:
                byte = texts[start][depth]
                end = bisect.bisect_right(texts, byte, start, stop, key=operator.itemgetter(depth))
                groups.setdefault(byte, []).append((start, end, depth + 1))
                start = end
        self.ended = tuple(ended)
        self.children = {byte: Trie(self.tokens, tuple(ranges)) for byte, ranges in groups.items()}
        return object.__getattribute__(self, name)

    def prefix(self) -> bytes:
        """What the tokens of a node with one range start with."""
        [(start, _, depth)] = self.ranges
        return self.tokens.texts[start][:depth]

    def below(self, text: bytes) -> "Trie":
        node = self
        for byte in text:
            node = node.children[byte]
        return node

    def going_on_with(self, next_bytes: frozenset[int]) -> "Trie | None":
        return None if next_bytes.isdisjoint(self.children) else self

    def everything(self) -> list[int]:
        return [token for start, stop, _ in self.ranges for token in self.tokens.ids[start:stop]]

    def along(self, pieces: Iterable[bytes]) -> list[int]:
        """The tokens that write a start of a text, or all of it."""
        node, found = self, list[int]()
        for piece in pieces:
            for byte in piece:
                if byte not in node.children:
                    return found
                node = node.children[byte]
                found += node.ended
        return found

    def steps(self, state: Term) -> list[tuple[int, "Trie", Term]]:
        """The edges that this node and a state have in common."""
        children = self.children
        shared = children.keys() & first_bytes(state)
        return [(byte, children[byte], target) for byte in shared if (target := derive(state, byte)) is not EMPTY]


@memo
def first_bytes(state: Term) -> frozenset[int]:
    """Every byte that may come next, and perhaps some that lead nowhere."""
    return _bytes_in(first_sets(state))


@memo
def _bytes_in(charsets: frozenset[Charset]) -> frozenset[int]:
    ranges = [span for symbols in charsets for span in charset.ranges(symbols)]
    return frozenset(byte for start, stop in ranges for byte in range(start, min(stop, 256)))
