"""Terms that divide a decimal number as it is written. They leave its syntax to another term.

`Remainder` is a DFA with a state for each remainder, so it can be combined and negated like any term. With a factor
such as 86,400 there are too many states to search for a completion, so `Multiples` works one out by rounding up.
"""

import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from fractions import Fraction

from minigen.automata.boolean import all_of
from minigen.automata.lazy import WithSubsets
from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.memo import memo
from minigen.core.terms import EMPTY, Term, cat, derive, derive_all, exactly, literals
from minigen.schema.ranges import DIGIT, NotBefore

MAX_REMAINDERS = 100  # a factor with more is large
SYMBOLS = "0123456789.-"
SHAPE = bytes.maketrans(b"123456789", b"0" * 9)  # -12.5 has the shape -00.0


class Remainder(Term):
    """Multiples of modulus / 10**places, by long division. After the point, `places` counts down."""

    def __init__(self, modulus: int, remainder: int, places: int, after_point: bool) -> None:
        self.modulus, self.remainder, self.places, self.after_point = modulus, remainder, places, after_point
        self.nullable = remainder * 10**places % modulus == 0

    def step(self, symbol: int) -> Term:
        if symbol in b"-.":
            return Remainder(self.modulus, self.remainder, self.places, symbol == ord("."))
        if self.after_point and not self.places:
            return self if symbol == ord("0") and self.nullable else EMPTY
        remainder = (self.remainder * 10 + symbol - ord("0")) % self.modulus
        return Remainder(self.modulus, remainder, self.places - self.after_point, self.after_point)

    def first_sets(self) -> Iterable[Charset]:
        return map(charset.of, SYMBOLS)

    def __str__(self) -> str:
        return f"<{self.remainder} mod {self.modulus}>"


def long_division(factor: Decimal) -> Remainder:
    whole, _, fraction = f"{factor:f}".partition(".")
    return Remainder(int(whole + fraction), 0, len(fraction), False)


def is_large(factor: Decimal) -> bool:
    return long_division(factor).modulus > MAX_REMAINDERS


def common_multiple(factors: list[Decimal]) -> Decimal:
    places = max((long_division(factor).places for factor in factors), default=0)
    return Decimal(f"{math.lcm(*(int(Fraction(factor) * 10**places) for factor in factors))}e-{places}")


class Multiples(WithSubsets):
    """The matches of `rest` that, after `text`, make a multiple of `factor` and of none of `avoided`."""

    def __init__(self, rest: Term, factor: Decimal, avoided: tuple[Decimal, ...], text: bytes) -> None:
        self.rest, self.factor, self.avoided, self.text = rest, factor, avoided, text
        self.nullable = rest.nullable and self._round_up(text) == text

    def step(self, symbol: int) -> Term:
        rest = derive(self.rest, symbol)
        return EMPTY if rest is EMPTY else Multiples(rest, self.factor, self.avoided, self.text + bytes([symbol]))

    def first_sets(self) -> Iterable[Charset]:
        return map(charset.of, SYMBOLS)

    def subsets(self) -> Iterator[Term]:
        """For each shape, leap from a match to the next multiple and on to the next match, until the two meet."""
        for lowest in _lowest_of_each_shape(self.rest):
            while (multiple := self._round_up(self.text + lowest)) and multiple.startswith(self.text):
                completion = multiple[len(self.text) :]
                if derive_all(self.rest, completion).nullable:
                    yield exactly(completion)
                    break
                shape = cat(*(DIGIT if symbol.isdigit() else literals(symbol) for symbol in completion.decode()))
                if not (later := _lowest_of_each_shape(all_of(self.rest, shape, NotBefore(completion.decode())))):
                    break
                [lowest] = later

    def _round_up(self, number: bytes) -> bytes | None:
        """The next multiple, away from zero, that has the same shape."""
        shape = number.translate(SHAPE)
        places = len(shape.partition(b".")[2])
        stride, *avoided = (_stride(factor, places) for factor in (self.factor, *self.avoided))
        if any(stride % other == 0 for other in avoided):
            return None
        value = int(number.translate(None, b"-."))
        value += -value % stride
        while any(value % other == 0 for other in avoided):
            value += stride
        digits = b"%0*d" % (shape.count(b"0"), value)
        return shape.replace(b"0", b"%c") % tuple(digits) if len(digits) == shape.count(b"0") else None


@memo
def _stride(factor: Decimal, places: int) -> int:
    """How far apart the multiples with that many places are, in units of the last place."""
    return (Fraction(factor) * 10**places).numerator


@memo
def _lowest_of_each_shape(term: Term) -> list[bytes]:
    """The shortest shapes come first. The syntax bounds a number's length, so this ends."""
    lowest: dict[bytes, bytes] = {}
    layer = {(term, b""): b""}
    while layer:
        following: dict[tuple[Term, bytes], bytes] = {}
        for (state, shape), text in layer.items():
            if state.nullable:
                lowest.setdefault(shape, text)
            for byte in SYMBOLS.encode():
                if (target := derive(state, byte)) is not EMPTY:
                    following.setdefault((target, shape + SHAPE[byte : byte + 1]), text + bytes([byte]))
        layer = following
    return list(lowest.values())
