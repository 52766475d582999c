"""Intersection and complement. Their derivatives are one line each, but they can be empty without looking so."""

import math
from collections.abc import Iterable

from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.memo import memo
from minigen.core.terms import (
    ANY_CHAR,
    ANYTHING,
    EMPTY,
    EPSILON,
    Cat,
    Chars,
    Or,
    Repeat,
    Term,
    Words,
    any_of,
    derive,
    derive_all,
    first_sets,
    literals,
    repeat,
    sequence,
)


class And(Term):
    """The texts that match every part. A list of words comes first, and a limit on length last."""

    def __init__(self, *parts: Term) -> None:
        self.parts = parts
        self.nullable = all(part.nullable for part in parts)
        self.min_length = max(0 if self.nullable else 1, *[part.min_length for part in parts])

    def step(self, symbol: int) -> Term:
        return all_of(*[derive(part, symbol) for part in self.parts])

    def first_sets(self) -> Iterable[Charset]:
        return [symbols for part in self.parts for symbols in first_sets(part)]

    def __str__(self) -> str:
        return f"({' & '.join(map(str, self.parts))})"


class Complement(Term):
    def __init__(self, body: Term) -> None:
        self.body, self.nullable = body, not body.nullable

    def step(self, symbol: int) -> Term:
        return negate(derive(self.body, symbol))

    def first_sets(self) -> Iterable[Charset]:
        return (*first_sets(self.body), charset.ANY)

    def __str__(self) -> str:
        return f"¬({self.body})"


def length(low: int, high: float = math.inf) -> Term:
    """Any text of `low` to `high` characters."""
    return repeat(ANY_CHAR, low, high)


def as_length(term: Term) -> Repeat | None:
    return term if isinstance(term, Repeat) and term.body is ANY_CHAR else None


def conditions_of(term: Term) -> tuple[Term, ...]:
    return term.parts if isinstance(term, And) else (term,)


def without_length(term: Term) -> tuple[Term, Repeat | None]:
    """A term as its other conditions, and its limit on length if it has one."""
    *others, last = conditions_of(term)
    limit = as_length(last)
    return (all_of(*others), limit) if limit else (term, None)


def all_of(*terms: Term) -> Term:
    if EMPTY in terms:
        return EMPTY
    parts = {part: None for term in terms if term is not ANYTHING for part in conditions_of(term)}
    if len(parts) < 2:
        return next(iter(parts), ANYTHING)
    if EPSILON in parts:
        return EPSILON if all(part.nullable for part in parts) else EMPTY
    # Lists of words become one list, and limits on length one limit.
    listed = next((part.options for part in parts if isinstance(part, Words)), None)
    low, high = 0, math.inf
    others = []
    for part in parts:
        if isinstance(part, Complement) and part.body in parts:
            return EMPTY
        if listed is not None and isinstance(part, Words):
            listed &= part.options
        elif listed is not None and isinstance(part, Complement) and isinstance(part.body, Words):
            listed -= part.body.options
        elif limit := as_length(part):
            low, high = max(low, limit.low), min(high, limit.high)
        else:
            others.append(part)
    if listed is not None:
        others.insert(0, literals(*[word for word in listed if low <= len(word) <= high]))
    elif low > 0 or high < math.inf:
        others += _limit_beside(others, low, high)
    if EMPTY in others:
        return EMPTY
    return And(*others) if len(others) > 1 else others[0]


def _limit_beside(others: list[Term], low: int, high: float) -> list[Term]:
    """What a limit on length adds to other conditions, which often imply one of its ends."""
    shortest = max([part.min_length for part in others], default=0)
    longest = min(map(max_length, others), default=math.inf)
    if shortest > high or longest < low:
        return [EMPTY]
    limit = length(0 if low <= shortest else low, math.inf if longest <= high else high)
    return [] if limit is ANYTHING else [limit]


@memo
def max_length(term: Term) -> float:
    """No match is longer."""
    match term:
        case Chars():
            return 1
        case Words():
            return max(map(len, term.options))
        case Repeat():
            return term.high * max_length(term.body)
        case Cat():
            return sum(map(max_length, sequence(term)))
        case Or():
            return max(map(max_length, term.parts))
        case And():
            return min(map(max_length, term.parts))
    return math.inf


@memo
def negate(term: Term) -> Term:
    """Every other text of characters. The complement is pushed inward, and never holds an And or an Or."""
    if term is EMPTY:
        return ANYTHING
    if isinstance(term, Complement):
        return term.body
    if isinstance(term, And):
        return any_of(*map(negate, term.parts))
    if isinstance(term, Or):
        return all_of(*map(negate, term.parts))
    if limit := as_length(term):
        longer = EMPTY if limit.high == math.inf else length(int(limit.high) + 1)
        return any_of(length(0, limit.low - 1), longer)
    return Complement(term)


def alternatives(term: Term) -> tuple[Term, ...]:
    """Terms whose union is this one. A limit on length is shared out among the options."""
    body, limit = without_length(term) if isinstance(term, And) else (term, None)
    if not isinstance(body, Or):
        return (term,)
    return tuple(all_of(option, limit) for option in body.parts) if limit else body.parts


def only_listed(term: Term) -> Term:
    """Turn a list of words with further conditions into the shorter list that meets them."""
    listed, *conditions = conditions_of(term)
    if not conditions or not isinstance(listed, Words):
        return term
    others = all_of(*conditions)
    return literals(*[word for word in listed.options if derive_all(others, map(ord, word)).nullable])
