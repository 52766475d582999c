"""From characters to bytes.

A pattern speaks of characters, but a token is bytes, and may end inside a character: "é" is C3 A9. UTF-8 writes a
code point as one to four digits, each in a byte whose high bits say which digit it is. So a set of characters
becomes a small term over bytes, much as the numbers from 0 to 25 are [01][0-9]|2[0-5].
"""

import bisect
from collections.abc import Sequence

from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.memo import memo
from minigen.core.terms import EMPTY, EPSILON, Cat, Chars, Or, Repeat, Term, any_of, cat, chars, repeat, sequence

Digit = Sequence[Charset]  # for each value of a digit, the bytes that may write it


def _digit(marker: int, bits: int) -> Digit:
    return [charset.span(marker + value, marker + value) for value in range(2**bits)]


MORE = _digit(0b10_000000, 6)
FORMS = [  # the code points from one number up to another, and their digits
    (0, 0x80, [_digit(0, 7)]),
    (0x80, 0x800, [_digit(0b110_00000, 5), MORE]),
    (0x800, 0x10000, [_digit(0b1110_0000, 4), MORE, MORE]),
    (0x10000, 0x110000, [_digit(0b11110_000, 3), MORE, MORE, MORE]),
]


def to_bytes(term: Term) -> Term:
    """A parsed pattern, with each set of characters replaced by its bytes."""
    if isinstance(term, Chars):
        return one_character(term.symbols)
    if isinstance(term, Cat):
        return cat(*map(to_bytes, sequence(term)))
    if isinstance(term, Or):
        return any_of(*map(to_bytes, term.parts))
    if isinstance(term, Repeat):
        return repeat(to_bytes(term.body), term.low, term.high)
    return term  # EMPTY or EPSILON


@memo
def one_character(symbols: Charset) -> Term:
    return any_of(*[in_digits(clipped(symbols, start, stop), digits) for start, stop, digits in FORMS])


def clipped(numbers: Charset, start: int, stop: int, shift: int = 0) -> Charset:
    """The numbers from `start` up to `stop`, each less `shift`."""
    first, last = bisect.bisect_right(numbers, start), bisect.bisect_left(numbers, stop)
    opening = [start] if first % 2 else []  # the cut goes through a range
    closing = [stop] if last % 2 else []
    return tuple(boundary - shift for boundary in [*opening, *numbers[first:last], *closing])


def in_digits(numbers: Charset, digits: Sequence[Digit]) -> Term:
    """Write a set of numbers digit by digit. First digits that leave the same remainders share an option."""
    if not numbers or not digits:
        return EPSILON if numbers else EMPTY
    unit = 1  # what a first digit of 1 is worth
    for digit in digits[1:]:
        unit *= len(digit)
    firsts: dict[Charset, list[Charset]] = {}
    for value in range(numbers[0] // unit, (numbers[-1] - 1) // unit + 1):
        remainders = clipped(numbers, value * unit, (value + 1) * unit, shift=value * unit)
        firsts.setdefault(remainders, []).append(digits[0][value])
    return any_of(*[cat(chars(charset.union(*first)), in_digits(rest, digits[1:])) for rest, first in firsts.items()])
