"""Sets of characters or bytes, as sorted boundaries: (48, 58, 97, 123) is [0-9a-z].

Every operation costs time in the number of ranges, never in the number of characters.
"""

import bisect
import functools
import itertools
import unicodedata
from collections.abc import Iterable, Iterator

from minigen.automata.cache import memo

Charset = tuple[int, ...]

ANY: Charset = (0, 0xD800, 0xE000, 0x110000)  # surrogates have no UTF-8 form


def span(first: int, last: int) -> Charset:
    return (first, last + 1)


def of(characters: str) -> Charset:
    return union(*(span(ord(character), ord(character)) for character in characters))


def ranges(charset: Charset) -> Iterator[tuple[int, int]]:
    """Each range as (start, stop), with the stop excluded."""
    return zip(charset[::2], charset[1::2])


def contains(charset: Charset, symbol: int) -> bool:
    return bisect.bisect_right(charset, symbol) % 2 == 1


def union(*charsets: Charset) -> Charset:
    merged: list[int] = []
    for start, stop in sorted(pair for charset in charsets for pair in ranges(charset)):
        if merged and start <= merged[-1]:
            merged[-1] = max(merged[-1], stop)
        else:
            merged += start, stop
    return tuple(merged)


def complement(charset: Charset) -> Charset:
    toggled = set(union(charset, span(0xD800, 0xDFFF))) ^ {0, 0x110000}
    return tuple(sorted(toggled))


def intersection(first: Charset, second: Charset) -> Charset:
    return complement(union(complement(first), complement(second)))


@memo
def partition(charsets: frozenset[Charset]) -> tuple[Charset, ...]:
    """Cut the symbols in `charsets` into the fewest pieces that lie wholly inside or outside each set."""
    toggles: dict[int, int] = {}
    for index, charset in enumerate(charsets):
        for boundary in charset:
            toggles[boundary] = toggles.get(boundary, 0) ^ (1 << index)
    pieces: dict[int, list[int]] = {}
    inside = 0  # one bit for each set that holds the current range
    for start, stop in itertools.pairwise(sorted(toggles)):
        inside ^= toggles[start]
        if inside:
            pieces.setdefault(inside, []).extend((start, stop))
    return tuple(map(tuple, pieces.values()))


def category(*names: str) -> Charset:
    """The characters in these Unicode general categories. "L" stands for "Lu", "Ll" and so on."""
    return union(*(charset for name, charset in _categories().items() if name.startswith(names)))


@functools.cache
def _categories() -> dict[str, Charset]:
    found: dict[str, list[int]] = {}
    start = 0
    names: Iterable[str] = map(unicodedata.category, map(chr, range(0x110000)))
    for name, run in itertools.groupby(names):
        stop = start + len(list(run))
        found.setdefault(name, []).extend((start, stop))
        start = stop
    return {name: tuple(boundaries) for name, boundaries in found.items()}
