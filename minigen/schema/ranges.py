"""Terms that compare a decimal number with a bound while it is being written, a digit at a time.

They leave the number's syntax to another term. Each has a few states for each digit of its bound.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from minigen.automata.boolean import all_of, negate
from minigen.automata.pattern import parse_python
from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.memo import memo
from minigen.core.terms import ANYTHING, EMPTY, EPSILON, Term, any_of, cat, literals, repeat

MINUS, POINT, ZERO = map(literals, "-.0")
DIGIT = parse_python(r"\d")
UNSIGNED = cat(DIGIT, ANYTHING)
EXPONENT = parse_python(r"0|[1-9]\d{0,2}")
ANY_ZERO = parse_python(r"0(\.0+)?([eE][-+]?\d{1,3})?")
SMALLEST = Decimal("1e-999")  # above zero


@dataclass(eq=False)
class NotBefore(Term):
    """Texts that do not sort before `text`. With the points lined up, that is how numbers compare."""

    text: str

    def step(self, symbol: int) -> Term:
        if symbol != ord(self.text[0]):
            return ANYTHING if symbol > ord(self.text[0]) else EMPTY
        return NotBefore(self.text[1:]) if self.text[1:] else ANYTHING

    def first_sets(self) -> Iterable[Charset]:
        return charset.of(self.text[0]), charset.span(ord(self.text[0]), ord("9"))

    def __str__(self) -> str:
        return f"<from {self.text}>"


def all_encodings(text: str) -> Term:
    """Every way to write a canonical number without an exponent: 5, 5.0, 5.00 and so on."""
    zeros = repeat(ZERO) if "." in text else repeat(cat(POINT, repeat(ZERO, 1)), 0, 1)
    return cat(literals("0", "-0") if text == "0" else literals(text), zeros)


@memo
def beyond(bound: Decimal, upward: bool) -> Term:
    """Numbers without an exponent that are at least `bound` if `upward`, and otherwise at most `bound`."""
    text = f"{bound.copy_abs():f}"
    digits = len(text.partition(".")[0])
    same_digits = cat(repeat(DIGIT, digits, digits), any_of(EPSILON, cat(POINT, ANYTHING)))
    # These two compare the number's size with the bound's, and both hold the bound's own.
    larger = any_of(cat(repeat(DIGIT, digits + 1, digits + 1), ANYTHING), all_of(same_digits, NotBefore(text)))
    smaller = all_of(UNSIGNED, any_of(negate(larger), all_encodings(text)))
    if bound < 0:
        return any_of(UNSIGNED, cat(MINUS, smaller)) if upward else cat(MINUS, larger)
    if upward:
        return larger if bound else any_of(UNSIGNED, all_encodings("0"))
    return any_of(cat(MINUS, UNSIGNED), smaller)


class Significand(Term):
    """The rest of a positive number that may have an exponent, and must lie between two bounds.

    Any digits can be brought near a bound by the right exponent. So the state is the range of exponents that would
    fit, from `least` to `most`, and two things change it:

    - A digit before the point makes the number ten times larger, so both ends fall by one. A zero between the point and
      the first significant digit does the opposite.
    - The significant digits are compared with each bound's own. `low` and `high` hold the bounds' remaining digits for
      as long as they are equal. Digits that sort before the low bound's need one more power of ten, and digits that
      sort after the high bound's one less.

    Between 2 and 500, "3" may take the exponents 0 to 2, "7" only 0 to 1, and "75" takes -1 to 0.
    """

    def __init__(self, low: str, high: str | None, least: int, most: int, has_begun: bool, after_point: bool) -> None:
        self.low, self.high, self.least, self.most = low, high, least, most
        self.has_begun, self.after_point = has_begun, after_point
        self.least_if_done = least + 1 if low else least  # 2.5 sorts before 2.51
        self.nullable = has_begun and self.least_if_done <= 0 <= most

    def step(self, symbol: int) -> Term:
        low, high, least, most, digit = self.low, self.high, self.least, self.most, chr(symbol)
        if digit in "eE":
            return _exponents(self.least_if_done, most) if self.has_begun else EMPTY
        if digit == ".":
            return Significand(low, high, least, most, self.has_begun, True)
        if digit == "0" and not self.has_begun:
            return Significand(low, high, least + 1, most + 1, False, True) if self.after_point else self
        if not self.after_point:
            least, most = least - 1, most - 1
        if digit < low[:1]:
            least += 1
        low = low[1:] if low.startswith(digit) else ""
        if high is not None:
            high = high or "0"
            if digit > high[0]:
                most -= 1
            high = high[1:] if high.startswith(digit) else None
        return Significand(low, high, least, most, True, self.after_point) if least <= most else EMPTY

    def first_sets(self) -> Iterable[Charset]:
        compared = ["0", *self.low[:1], *(self.high or "")[:1]]
        return [
            charset.of("eE"),
            charset.of("."),
            *[each for digit in compared for each in NotBefore(digit).first_sets()],
        ]

    def __str__(self) -> str:
        return "<in range>"


@memo
def _exponents(least: int, most: int) -> Term:
    def sizes(low: int, high: int) -> Term:
        return cat(repeat(ZERO, 0, 2), all_of(EXPONENT, beyond(Decimal(low), True), beyond(Decimal(high), False)))

    return any_of(cat(literals("", "+"), sizes(least, most)), cat(MINUS, sizes(-most, -least)))


def between(low: Decimal, high: Decimal, syntax: Term) -> Term:
    """Numbers with or without an exponent, from `low` to `high`. `syntax` is for what follows the sign."""

    def sizes(low: Decimal, high: Decimal) -> Term:
        zero = ANY_ZERO if low <= 0 <= high else EMPTY
        if (low := max(low, SMALLEST)) > high:
            return zero
        low_digits, high_digits = ("".join(map(str, bound.as_tuple().digits)).rstrip("0") for bound in (low, high))
        start = Significand(low_digits, high_digits, low.adjusted() + 1, high.adjusted() + 1, False, False)
        return any_of(zero, all_of(syntax, start))

    return any_of(sizes(low, high), cat(MINUS, sizes(-high, -low)))
