"""From a formula about numbers to a term over their decimal digits.

A number must be valid as the decimal that was written and also as the double that a parser makes of it. Rounding
keeps order, so inclusive bounds are safe as they are, and an exclusive one moves to the next double. Where
rounding could change a verdict in any other way, a fraction is held to the 15 digits that a double preserves.

A formula of bounds is a set of ranges, whose numbers may have an exponent. A divisor or a negated constant is checked
on the plain digits, so it allows none.
"""

import itertools
import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from minigen.automata.boolean import all_of, negate, only_listed
from minigen.automata.pattern import Approximation, parse_ecma, parse_python
from minigen.core.memo import memo
from minigen.core.terms import ANYTHING, EMPTY, Term, any_of, literals
from minigen.schema.digits import Multiples, common_multiple, is_large, long_division
from minigen.schema.formulas import (
    FALSE,
    TRUE,
    Constants,
    Fact,
    Formula,
    and_,
    conjuncts,
    facts,
    fold,
    power_set,
    rewrite,
)
from minigen.schema.logic import Pattern
from minigen.schema.ranges import all_encodings, between, beyond

MAX_DIGITS = 40  # on each side of the point, unless the schema's own numbers need more
MAX_DIVISOR_CASES = 32
LARGEST = Decimal(repr(sys.float_info.max))

Ranges = list[tuple[Decimal, Decimal]]  # the lowest and the highest number of each

FRACTION, EXPONENT = rf"\.\d{{1,{MAX_DIGITS}}}", r"[eE](?s:.*)"
FLOAT = parse_python(rf"(0|[1-9]\d{{0,{MAX_DIGITS - 1}}})({FRACTION}({EXPONENT})?|{EXPONENT})")
WHOLE = parse_python(r"-?\d+")
SURVIVES_ROUNDING = parse_python(r"-?(\d+|0\.0*\d{1,15}|[\d.]{1,16})")


@dataclass(eq=False)
class Above(Fact):
    """The fact x >= bound, or x > bound if `strict`."""

    bound: float
    strict: bool


@dataclass(eq=False)
class MultipleOf(Fact):
    factor: Decimal


class Integer(Fact):
    """Unlike `MultipleOf(1)`, this is written without a point."""

    factor = Decimal(1)


INTEGER = Integer()


def to_decimal(number: float) -> Decimal:
    return Decimal(int(number)) if number == int(number) else Decimal(repr(number))


def canonical(number: float) -> str:
    """The one text that stands for a number in an enum, so that 1 and 1.0 are the same entry."""
    return f"{to_decimal(number):f}"


@memo
def number_term(formula: Formula, distinct: bool) -> Term:
    """The numbers that satisfy a formula. If they must be `distinct`, rounding may not make two of them equal."""
    if formula is FALSE:
        return EMPTY
    if distinct:
        return _without_exponent(formula, distinct)
    ranges = fold(formula, _ranges, _intersection, lambda *options: sum(options, []))
    patterns = [_narrow(fact, holds) for fact, holds in facts(formula) if isinstance(fact, Pattern)]
    floats = all_of(any_of(*[between(low, high, FLOAT) for low, high in ranges]), *patterns)
    if all(isinstance(fact, Above) for fact, _ in facts(formula)):  # then `floats` has every fraction already
        formula = and_(formula, INTEGER)
    return any_of(_without_exponent(formula, distinct), floats)


def _ranges(fact: Fact, holds: bool) -> Ranges:
    """Where a fact is known to hold, or to fail, for a number that a parser reads as a double."""
    if isinstance(fact, Above):
        bound = float(fact.bound)
        is_exact = bound == fact.bound and Decimal(repr(bound)) == Decimal(repr(fact.bound))  # a long integer is not
        if fact.strict == holds or not is_exact:
            bound = math.nextafter(bound, math.inf if holds else -math.inf)
        return [(Decimal(repr(bound)), LARGEST) if holds else (-LARGEST, Decimal(repr(bound)))]
    if isinstance(fact, Constants) and holds:  # those that `json.dumps` writes with an exponent
        written = [repr(float(text)) for text in sorted(fact.texts) if canonical(float(text)) == text]
        return [(Decimal(text), Decimal(text)) for text in written if "e" in text]
    return [(-LARGEST, LARGEST)] if isinstance(fact, Pattern) else []


def _intersection(*parts: Ranges) -> Ranges:
    common = [(-LARGEST, LARGEST)]
    for part in parts:
        overlaps = {(max(low, start), min(high, end)) for low, high in common for start, end in part}
        common = sorted((low, high) for low, high in overlaps if low <= high)
    return common


def _without_exponent(formula: Formula, distinct: bool) -> Term:
    if any(isinstance(part, Constants) for part in conjuncts(formula)):
        return only_listed(fold(formula, _narrow, all_of, any_of))
    syntax = all_of(_syntax(formula), SURVIVES_ROUNDING if distinct else ANYTHING)
    if INTEGER in conjuncts(formula):  # the syntax sees to that
        formula = rewrite(formula, lambda fact, holds: TRUE if fact is INTEGER and holds else None)
    divisors = [(fact, holds) for fact, holds in facts(formula) if isinstance(fact, MultipleOf)]
    if not is_large(common_multiple([fact.factor for fact, holds in divisors if holds])):
        return all_of(syntax, fold(formula, _narrow, all_of, any_of))
    # Too many remainders to search. Split by which factors divide the number, and leave each case to arithmetic.
    required = [fact for fact in conjuncts(formula) if isinstance(fact, MultipleOf)]
    optional = dict.fromkeys(fact for fact, _ in divisors if fact not in required)
    cases = ([*required, *chosen] for chosen in itertools.islice(power_set(optional), MAX_DIVISOR_CASES))
    return any_of(*(_divided_by(case, formula, syntax) for case in cases))


def _divided_by(case: list[MultipleOf], formula: Formula, syntax: Term) -> Term:
    """The numbers that satisfy the formula if the factors of `case` divide them, and no others do."""
    avoided: list[Decimal] = []

    def narrow(fact: Fact, holds: bool) -> Term:
        if isinstance(fact, MultipleOf) and holds != (fact in case):
            return EMPTY
        if not case or not isinstance(fact, MultipleOf | Integer) or (fact is INTEGER and holds):
            return _narrow(fact, holds)
        if not holds:
            avoided.append(fact.factor)
        return SURVIVES_ROUNDING

    rest = all_of(syntax, fold(formula, narrow, all_of, any_of))
    factor = common_multiple([fact.factor for fact in case])
    return Multiples(rest, factor, tuple(avoided), b"") if case and rest is not EMPTY else rest


def _syntax(formula: Formula) -> Term:
    """Finite numbers, with enough digits for the formula's own."""
    sizes = [text.lstrip("-").partition(".") for fact, holds in facts(formula) for text in _numbers_in(fact, holds)]
    digits = max([MAX_DIGITS, *(len(before) + 1 for before, _, _ in sizes)])
    places = max([MAX_DIGITS, *(len(after) + 1 for _, _, after in sizes)])
    fractions = "" if INTEGER in conjuncts(formula) else rf"|-?(0|[1-9]\d{{0,14}})\.\d{{1,{places}}}"
    syntax = _parse(rf"-?(0|[1-9]\d{{0,{digits - 1}}})" + fractions)
    if digits <= sys.float_info.max_10_exp:
        return syntax
    return all_of(syntax, beyond(LARGEST, False), beyond(-LARGEST, True))


_parse = memo(parse_python)


def _numbers_in(fact: Fact, holds: bool) -> Iterable[str]:
    if isinstance(fact, Constants):
        return fact.texts
    if isinstance(fact, Above) and fact.bound:
        return [f"{_safe_bound(fact, holds):f}"]
    return [f"{fact.factor:f}"] if isinstance(fact, MultipleOf) else []


def _narrow(fact: Fact, holds: bool) -> Term:
    if isinstance(fact, Above):
        return beyond(_safe_bound(fact, holds), holds)
    if isinstance(fact, Pattern) and holds:
        return parse_ecma(fact.source, Approximation.UNDER)
    if isinstance(fact, Constants) and holds:
        return literals(*fact.texts, *[text + ".0" for text in fact.texts if "." not in text and len(text) < 15])
    if fact is INTEGER and holds:
        return WHOLE
    if isinstance(fact, Constants):
        term = any_of(*map(all_encodings, sorted(_numbers_in(fact, holds))))
    elif isinstance(fact, MultipleOf | Integer):
        term = long_division(fact.factor)
    else:
        return EMPTY
    return all_of(term if holds else negate(term), SURVIVES_ROUNDING)


def _safe_bound(fact: Above, upward: bool) -> Decimal:
    """An inclusive bound that is safe both as a decimal and as a double."""
    bound = fact.bound
    if fact.strict == upward:
        bound = math.nextafter(bound, math.inf if upward else -math.inf)
    if math.isinf(bound):
        return Decimal(int(fact.bound) * 2)
    # A large double's shortest form is not its exact value; validators may compare with either.
    return (max if upward else min)(to_decimal(bound), Decimal(repr(bound).removesuffix(".0")))
