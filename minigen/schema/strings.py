"""From a formula about strings to a term over their characters."""

import functools
from dataclasses import dataclass

from minigen.automata.boolean import all_of, length, negate, only_listed
from minigen.automata.pattern import Approximation, parse_ecma, parse_python
from minigen.core.memo import memo
from minigen.core.terms import EMPTY, Term, any_of, literals
from minigen.schema.formats import FORMATS
from minigen.schema.formulas import Constants, Fact, Formula, fold
from minigen.schema.logic import Pattern, view
from minigen.schema.numbers import number_term


@dataclass(eq=False)
class MinLength(Fact):
    count: int


@dataclass(eq=False)
class Format(Fact):
    name: str


@dataclass(eq=False)
class Numeral(Fact):
    """The string spells a number that fits `schema`, as a `Decimal` or a key of a `dict[int, ...]` does."""

    schema: Formula


@memo
def string_term(formula: Formula) -> Term:
    """The strings that satisfy a formula under every validator's reading."""
    return only_listed(fold(formula, _narrow, all_of, any_of))


def _narrow(fact: Fact, holds: bool) -> Term:
    match fact:
        case Pattern():
            term = parse_ecma(fact.source, Approximation.UNDER if holds else Approximation.OVER)
        case MinLength():
            term = length(fact.count)
        case Constants():
            term = literals(*fact.texts)
        case Format():
            term = _format(fact.name, holds)
        case Numeral():
            term = number_term(view(fact.schema, "number"), False)
        case _:
            return EMPTY  # what is unknown is never relied on
    return term if holds else negate(term)


@functools.cache
def _format(name: str, holds: bool) -> Term:
    surely, possibly = FORMATS[name]
    return parse_python(surely if holds else rf"(?s)({possibly})\n?")  # some validators overlook a last newline
