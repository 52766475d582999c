"""From characters to bytes, lazily: UTF-8, and the escapes of a JSON string.

The core turns a whole pattern into bytes at once. That cannot work under a complement, which would then hold
malformed text. `Encoded` keeps the term over characters, and encodes only the character that comes next.
"""

import enum
import functools
import json

from minigen.automata.counts import merged
from minigen.automata.lazy import Lazy
from minigen.core import charset, utf8
from minigen.core.charset import Charset
from minigen.core.dfa import transitions
from minigen.core.terms import EMPTY, EPSILON, Term, any_of, cat, chars, derive, exactly

QUOTE = exactly(b'"')
ESCAPED = [*range(32), *b'"\\']
UNESCAPED = charset.complement(charset.of("".join(map(chr, ESCAPED))))
NOT_PRINTABLE_ASCII = charset.complement((32, 127))
SELF_ENCODING = frozenset(range(128)).difference(ESCAPED)
SHORT_ESCAPES = {ord(character): letter for character, letter in zip('"\\/\b\f\n\r\t', '"\\/bfnrt')}
HEX = [charset.of(f"{value:x}{value:X}") for value in range(16)]


class Encoding(enum.IntEnum):
    UTF8 = enum.auto()
    JSON = enum.auto()  # the inside of a string and its closing quote, escaped as `json.dumps` does it
    JSON_WIDE_ESCAPE = enum.auto()  # the same, but what is not printable ASCII may also be written as \uXXXX
    JSON_ANY_ESCAPE = enum.auto()  # and here any character may


CLOSERS = dict.fromkeys(Encoding, QUOTE) | {Encoding.UTF8: EPSILON}


class Encoded(Lazy):
    """The bytes that encode a text in `text`."""

    def __init__(self, text: Term, encoding: Encoding) -> None:
        self.text, self.encoding, self.closer = text, encoding, CLOSERS[encoding]
        self.nullable = text.nullable and self.closer.nullable
        self.min_length = text.min_length + self.closer.min_length

    def step(self, symbol: int) -> Term:
        if symbol in SELF_ENCODING:
            return encoded(derive(self.text, symbol), self.encoding)
        return super().step(symbol)

    def expand(self) -> Term:
        options = [
            cat(encode_character(symbols, self.encoding), encoded(rest, self.encoding))
            for symbols, rest in transitions(self.text)
        ]
        return any_of(*options, self.closer if self.text.nullable else EMPTY)

    def __str__(self) -> str:
        return str(cat(self.text, self.closer))


def encoded(text: Term, encoding: Encoding) -> Term:
    if text is EMPTY or text is EPSILON:
        return cat(text, CLOSERS[encoding])
    return Encoded(merged(text), encoding)


def canonical_bytes(text: str, encoding: Encoding) -> bytes:
    """The canonical way to encode a text, without a closing quote."""
    return (text if encoding is Encoding.UTF8 else json.encoder.encode_basestring(text)[1:-1]).encode()


@functools.lru_cache(maxsize=512)  # a large set is slow to encode, so this outlasts the cache budget
def encode_character(symbols: Charset, encoding: Encoding) -> Term:
    """The bytes of one character from a set."""
    if encoding is Encoding.UTF8:
        return utf8.one_character(symbols)
    plain = utf8.one_character(charset.intersection(symbols, UNESCAPED))
    if encoding is Encoding.JSON:
        escapes = [canonical_bytes(chr(code), encoding) for code in ESCAPED if charset.contains(symbols, code)]
        return any_of(plain, exactly(*escapes))
    letters = "".join(letter for code, letter in SHORT_ESCAPES.items() if charset.contains(symbols, code))
    if encoding is Encoding.JSON_WIDE_ESCAPE:
        symbols = charset.intersection(symbols, NOT_PRINTABLE_ASCII)
    return any_of(plain, cat(exactly(b"\\"), any_of(chars(charset.of(letters)), _unicode_escape(symbols))))


def _unicode_escape(symbols: Charset) -> Term:
    """What follows the backslash: uXXXX, or a whole surrogate pair, never half of one."""
    single = utf8.in_digits(utf8.clipped(symbols, 0, 0x10000), [HEX] * 4)
    high = [HEX[0xD:0xE], HEX[0x8:0xC], HEX, HEX]
    between = [[charset.of("\\")], [charset.of("u")]]  # digits with a single value
    low = [HEX[0xD:0xE], HEX[0xC:], HEX, HEX]
    pair = utf8.in_digits(utf8.clipped(symbols, 0x10000, 0x110000, shift=0x10000), high + between + low)
    return cat(exactly(b"u"), any_of(single, pair))
