"""Sets of characters or bytes, as sorted boundaries: (48, 58, 97, 123) is [0-9a-z].

Every operation costs time in the number of ranges, never in the number of characters.
"""

import bisect
from collections.abc import Iterator

Charset = tuple[int, ...]

ANY: Charset = (0, 0xD800, 0xE000, 0x110000)  # the surrogates between have no UTF-8 form


def span(first: int, last: int) -> Charset:
    return (first, last + 1)


def of(characters: str) -> Charset:
    return union(*(span(ord(character), ord(character)) for character in characters))


def ranges(charset: Charset) -> Iterator[tuple[int, int]]:
    """Each range as (start, stop), with the stop excluded."""
    return zip(charset[::2], charset[1::2])


def contains(charset: Charset, symbol: int) -> bool:
    return bisect.bisect_right(charset, symbol) % 2 == 1  # an odd number of boundaries lie at or below a member


def union(*charsets: Charset) -> Charset:
    merged: list[int] = []
    for start, stop in sorted(pair for charset in charsets for pair in ranges(charset)):
        if merged and start <= merged[-1]:
            merged[-1] = max(merged[-1], stop)
        else:
            merged += start, stop
    return tuple(merged)


def complement(charset: Charset) -> Charset:
    boundaries = set(union(charset, span(0xD800, 0xDFFF)))
    return tuple(sorted(boundaries ^ {0, 0x110000}))  # one more boundary at each end swaps inside and outside


def intersection(first: Charset, second: Charset) -> Charset:
    return complement(union(complement(first), complement(second)))


def show(charset: Charset) -> str:
    """The set as a pattern would write it."""
    if len(charset) == 2 and charset[1] == charset[0] + 1:
        return show_symbol(charset[0])
    negated = charset[-1] == ANY[-1]
    members = ""
    for start, stop in ranges(complement(charset) if negated else charset):
        first, last = show_symbol(start, "\\]^-"), show_symbol(stop - 1, "\\]^-")
        members += first if first == last else f"{first}-{last}"
    if not members:
        return r"[\s\S]"
    return f"[^{members}]" if negated else f"[{members}]"


def show_symbol(symbol: int, special: str = "\\.^$*+?{[()|") -> str:
    character = chr(symbol)
    if character in special:
        return "\\" + character
    may_be_a_byte = 128 <= symbol < 256
    return character if character.isprintable() and not may_be_a_byte else ascii(character)[1:-1]
