"""From characters to bytes: UTF-8, and the escapes of a JSON string.

Patterns and lengths speak of characters, but a token may end inside one. `Spelled` lets a term over characters be
walked byte by byte. The bytes of a character set are worked out once and shared by every term that uses the set.
"""

import enum
import json
from collections.abc import Callable, Sequence

from minigen.automata import charset
from minigen.automata.cache import memo
from minigen.automata.charset import Charset
from minigen.automata.terms import EMPTY, EPSILON, Lazy, Term, any_of, cat, chars, derive, edges, exactly

QUOTE = exactly(b'"')
NEEDS_ESCAPE = charset.union(charset.span(0, 31), charset.of('"\\'))
SHORT_ESCAPES = {ord(character): letter for character, letter in zip('"\\/\b\f\n\r\t', '"\\/bfnrt')}


class Style(enum.IntEnum):
    UTF8 = enum.auto()
    JSON = enum.auto()  # the inside of a string and its closing quote, escaped as `json.dumps` does it
    JSON_ANY_ESCAPE = enum.auto()  # the same, but any character may also be written as \uXXXX


class Spelled(Lazy):
    """The bytes that spell a text in `text`."""

    def __init__(self, text: Term, style: Style) -> None:
        self.text, self.style = text, style
        self.nullable = text.nullable and style is Style.UTF8
        self.min_length = text.min_length + (style is not Style.UTF8)

    def step(self, symbol: int) -> Term:
        if 32 <= symbol < 128 and symbol not in b'"\\':  # most bytes spell themselves
            return spelled(derive(self.text, symbol), self.style)
        return super().step(symbol)

    def expand(self) -> Term:
        options = [cat(spell(symbols, self.style), spelled(rest, self.style)) for symbols, rest in edges(self.text)]
        return any_of(*options, closer(self.style) if self.text.nullable else EMPTY)


def spelled(text: Term, style: Style) -> Term:
    if text is EMPTY or text is EPSILON:
        return cat(text, closer(style))
    return Spelled(text, style)


def closer(style: Style) -> Term:
    return EPSILON if style is Style.UTF8 else QUOTE


def json_bytes(text: str) -> bytes:
    """A string in `Style.JSON`."""
    return json.dumps(text, ensure_ascii=False)[1:].encode()


@memo
def spell(symbols: Charset, style: Style) -> Term:
    """The bytes of one character from a set."""
    if style is Style.UTF8:
        return _utf8(symbols)
    plain = _utf8(charset.intersection(symbols, charset.complement(NEEDS_ESCAPE)))
    if style is Style.JSON:
        escaped = [code for code in (*range(32), *b'"\\') if charset.contains(symbols, code)]
        return any_of(plain, exactly(*(json_bytes(chr(code))[:-1] for code in escaped)))
    letters = "".join(letter for code, letter in SHORT_ESCAPES.items() if charset.contains(symbols, code))
    return any_of(plain, cat(exactly(b"\\"), any_of(chars(charset.of(letters)), _unicode_escape(symbols))))


# A digit of an encoding: how many bits of the code point it carries, and the bytes that write each value.
Digit = tuple[int, Callable[[int], bytes]]


def _marked(bits: int, marker: int) -> Digit:
    return bits, lambda value: bytes([marker | value])


def _hexadecimal(bits: int, base: int = 0) -> Digit:
    return bits, lambda value: b"%x%X" % (base + value, base + value)


def _utf8(symbols: Charset) -> Term:
    more = _marked(6, 0x80)
    return any_of(
        _encode(_window(symbols, 0, 0x80), [_marked(7, 0)]),
        _encode(_window(symbols, 0x80, 0x800), [_marked(5, 0xC0), more]),
        _encode(_window(symbols, 0x800, 0x10000), [_marked(4, 0xE0), more, more]),
        _encode(_window(symbols, 0x10000, 0x110000), [_marked(3, 0xF0), more, more, more]),
    )


def _unicode_escape(symbols: Charset) -> Term:
    """What follows the backslash: uXXXX, or a whole surrogate pair, never half of one."""

    def fixed(letters: bytes) -> Digit:
        return 0, lambda _: letters

    nibble = _hexadecimal(4)
    high = [fixed(b"dD"), _hexadecimal(2, 0x8), nibble, nibble]
    low = [fixed(b"dD"), _hexadecimal(2, 0xC), nibble, nibble]
    astral = tuple(boundary - 0x10000 for boundary in _window(symbols, 0x10000, 0x110000))
    pair = _encode(astral, [*high, fixed(b"\\"), fixed(b"u"), *low])
    return cat(exactly(b"u"), any_of(_encode(_window(symbols, 0, 0x10000), [nibble] * 4), pair))


def _window(symbols: Charset, start: int, stop: int) -> Charset:
    clipped = ((max(low, start), min(high, stop)) for low, high in charset.ranges(symbols))
    return tuple(boundary for low, high in clipped if low < high for boundary in (low, high))


def _encode(values: Charset, digits: Sequence[Digit]) -> Term:
    """Write a set of numbers digit by digit. First digits that allow the same remainders share an edge."""
    if not values or not digits:
        return EPSILON if values else EMPTY
    (_, write), rest = digits[0], digits[1:]
    block = 1 << sum(bits for bits, _ in rest)
    leading: dict[Charset, bytes] = {}
    for digit in range(values[0] // block, (values[-1] - 1) // block + 1):
        remainders = tuple(boundary - digit * block for boundary in _window(values, digit * block, (digit + 1) * block))
        leading[remainders] = leading.get(remainders, b"") + write(digit)
    options = [cat(chars(charset.of(first.decode("latin-1"))), _encode(tail, rest)) for tail, first in leading.items()]
    return any_of(*options)
