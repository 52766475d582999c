"""Boolean formulas over facts about a value. Like terms, equal formulas are one object, and builders simplify.

A negation is pushed down to the facts, so `allOf`, `anyOf` and `not` never make anything but this one shape.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TypeVar

from minigen.core.interned import Interned
from minigen.core.memo import cache_budget, memo

PART_WORK = 100  # formulas are mostly taken apart and found again, which makes no new table entry but takes time

T = TypeVar("T")


class Formula(metaclass=Interned):
    at_end = False  # for an array or an object: whether this holds if no more members come


class Fact(Formula):
    def opposite(self) -> Formula:
        """Call `not_`, which remembers it."""
        return Not(self)


class Not(Formula):
    def __init__(self, fact: Fact) -> None:
        self.fact, self.at_end = fact, not fact.at_end


class All(Formula):
    def __init__(self, *parts: Formula) -> None:
        self.parts, self.at_end = parts, all(part.at_end for part in parts)


class Some(Formula):
    def __init__(self, *parts: Formula) -> None:
        self.parts, self.at_end = parts, any(part.at_end for part in parts)


@dataclass(eq=False)
class Constants(Fact):
    """A string, a number or a boolean is one of these. Such lists merge, so that a long `enum` is one fact."""

    texts: frozenset[str]


class Unknown(Fact):
    """A fact that validators disagree on. Neither it nor its negation is ever relied on."""

    def opposite(self) -> Formula:
        return self


TRUE, FALSE, UNKNOWN = All(), Some(), Unknown()


def conjuncts(formula: Formula) -> tuple[Formula, ...]:
    return formula.parts if isinstance(formula, All) else (formula,)


def disjuncts(formula: Formula) -> tuple[Formula, ...]:
    return formula.parts if isinstance(formula, Some) else (formula,)


def and_(*formulas: Formula) -> Formula:
    parts = {part: None for formula in formulas for part in conjuncts(formula)}  # a set's order would vary
    if len(parts) < 2:
        return next(iter(parts), TRUE)
    if FALSE in parts or _has_opposites(parts):
        return FALSE
    if lists := [part.texts for part in parts if isinstance(part, Constants)]:
        signs = [(part, part.fact if isinstance(part, Not) else part) for part in parts]
        excluded = [fact.texts for part, fact in signs if isinstance(fact, Constants) and part is not fact]
        if not (texts := frozenset.intersection(*lists).difference(*excluded)):
            return FALSE
        others = [part for part, fact in signs if not isinstance(fact, Constants)]
        return All(Constants(texts), *others) if others else Constants(texts)
    return All(*parts)


def or_(*formulas: Formula) -> Formula:
    parts = {part: None for formula in formulas for part in disjuncts(formula)}
    if TRUE in parts or _has_opposites(parts):
        return TRUE
    if len(lists := [part.texts for part in parts if isinstance(part, Constants)]) > 1:
        merged = Constants(frozenset().union(*lists))
        parts = {merged if isinstance(part, Constants) else part: None for part in parts}
    return next(iter(parts)) if len(parts) == 1 else Some(*parts)


def _has_opposites(parts: dict[Formula, None]) -> bool:
    cache_budget.spend(PART_WORK * len(parts))
    return any(part.fact in parts for part in parts if isinstance(part, Not))


@memo
def not_(formula: Formula) -> Formula:
    if isinstance(formula, All):
        return or_(*map(not_, formula.parts))
    if isinstance(formula, Some):
        return and_(*map(not_, formula.parts))
    if isinstance(formula, Not):
        return formula.fact
    assert isinstance(formula, Fact)
    return formula.opposite()


def signed(formula: Formula, holds: bool) -> Formula:
    return formula if holds else not_(formula)


@memo
def facts(formula: Formula) -> tuple[tuple[Fact, bool], ...]:
    """Each fact in a formula, in order, with whether it is to hold."""
    if isinstance(formula, All | Some):
        found = dict.fromkeys(signed_fact for part in formula.parts for signed_fact in facts(part))
        return tuple(found)
    if isinstance(formula, Not):
        return ((formula.fact, False),)
    assert isinstance(formula, Fact)
    return ((formula, True),)


def rewrite(formula: Formula, replace: Callable[[Fact, bool], Formula | None]) -> Formula:
    """Put `replace(fact, holds)` in place of each fact (holds) or negated fact. None leaves it as it is."""
    return fold(formula, lambda fact, holds: replace(fact, holds) or signed(fact, holds), and_, or_)


def fold(
    formula: Formula, of_fact: Callable[[Fact, bool], T], of_all: Callable[..., T], of_some: Callable[..., T]
) -> T:
    """Give a formula another meaning, from those of its facts and of "and" and "or". Shared parts are visited once."""
    done: dict[Formula, T] = {}

    def visit(part: Formula) -> T:
        if isinstance(part, Fact):
            return of_fact(part, True)
        if isinstance(part, Not):
            return of_fact(part.fact, False)
        assert isinstance(part, All | Some)
        if part not in done:
            cache_budget.spend(PART_WORK * len(part.parts))
            done[part] = (of_all if isinstance(part, All) else of_some)(*map(visit, part.parts))
        return done[part]

    return visit(formula)


def without_unknowns(formula: Formula) -> Formula:
    return rewrite(formula, lambda fact, _: FALSE if fact is UNKNOWN else None)


def power_set(parts: Collection[T]) -> Iterator[tuple[T, ...]]:
    """The smallest first: (), (a,), (b,), (a, b)."""
    return (chosen for size in range(len(parts) + 1) for chosen in itertools.combinations(parts, size))
