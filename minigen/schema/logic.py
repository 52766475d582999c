"""What a schema means: for each type of JSON value, a formula over a few kinds of fact.

A formula is exact. Only later is each fact, negated or not, narrowed to the texts that are generated, which is why
negation never lets an invalid text in.

Arrays and objects share two facts, `Member` and `AtLeast`. `outcomes` takes a formula's derivative by a member, just
as `derive` takes a pattern's by a character. It touches only the rules that speak of that member, and decides what
they say of it for good, so independent rules cost their sum.
"""

from dataclasses import dataclass
from typing import NamedTuple

from minigen.core.memo import memo
from minigen.schema.formulas import (
    FALSE,
    TRUE,
    UNKNOWN,
    Fact,
    Formula,
    Not,
    and_,
    conjuncts,
    facts,
    not_,
    rewrite,
    signed,
)
from minigen.schema.intent import NO_INTENT

TYPES = ("null", "boolean", "number", "string", "array", "object")
MAX_OUTCOMES = 24

Key = str | int | None  # a property's name, an item's index, or None for a key that no rule names


class Subschema(Fact):
    """A value fits a schema. Its formulas are filled in afterwards, so it may refer to itself."""

    def __init__(self, identity: object) -> None:
        self.formulas: dict[str, Formula] = {}  # by type; a type that is missing is ruled out
        self.intent = NO_INTENT
        self.has_ref = False


@dataclass(eq=False)
class Pattern(Fact):
    """A regular expression is found in a string, or in a number's text."""

    source: str


@dataclass(eq=False)
class Declares(Fact):
    """Always true. It carries the keys that `keyword` names, in order, and vanishes under negation."""

    keyword: str
    keys: tuple[str, ...]

    def opposite(self) -> Formula:
        return FALSE


class Member(Fact):
    """The member with this key fits `schema`. If there is no such member, the verdict is `if_absent`."""

    def __init__(self, key: Key, schema: Formula, if_absent: bool) -> None:
        self.key, self.schema, self.at_end = key, schema, if_absent

    def opposite(self) -> Formula:
        return Member(self.key, not_(self.schema), not self.at_end)

    def applies_to(self, key: Key, key_fits: frozenset[Formula]) -> bool:
        return key == self.key


class AtLeast(Fact):
    """At least `count` more members fit `schema`, of those whose key fits `keys` and is not `skipped`."""

    def __init__(self, count: int, schema: Formula, keys: Formula, skipped: tuple[Key, ...]) -> None:
        self.count, self.schema, self.keys, self.skipped = count, schema, keys, skipped
        self.counts_all = schema is TRUE and keys is TRUE and not skipped
        self._skipped = frozenset(skipped)

    def applies_to(self, key: Key, key_fits: frozenset[Formula]) -> bool:
        return key not in self._skipped and (self.keys is TRUE or self.keys in key_fits)

    def one_fewer(self) -> Formula:
        return AtLeast(self.count - 1, self.schema, self.keys, self.skipped) if self.count > 1 else TRUE


Use = tuple[Member | AtLeast, bool]  # a fact in a rule, with whether it is to hold


class ExactlyOne(Fact):
    """A `oneOf` of objects. It is written out only when their tags are known, which tell most pairs apart."""

    def __init__(self, *branches: Formula) -> None:
        self.branches = branches


def at_least(count: int, schema: Formula = TRUE) -> Formula:
    return AtLeast(count, schema, TRUE, ()) if count > 0 else TRUE


def has(key: str) -> Formula:
    return Member(key, TRUE, False)


def every(schema: Formula, keys: Formula = TRUE, skipped: tuple[Key, ...] = ()) -> Formula:
    """Every such member fits the schema: there is not even one that fails it."""
    return Not(AtLeast(1, not_(schema), keys, skipped))


def view(schema: Formula, kind: str) -> Formula:
    """The formula that a combination of subschemas puts on values of one type."""
    if isinstance(schema, Subschema):
        return schema.formulas.get(kind, FALSE)
    return rewrite(schema, lambda fact, holds: signed(view(fact, kind), holds) if isinstance(fact, Subschema) else None)


@memo
def is_void(schema: Formula) -> bool:
    """Whether it is plain, without a search, that no value fits."""
    return all(_is_contradiction(view(schema, kind)) for kind in TYPES)


def _is_contradiction(formula: Formula) -> bool:
    parts = set(conjuncts(formula))
    certain = (part for part in parts if (UNKNOWN, True) not in facts(part))
    return formula is FALSE or any(parts.issuperset(conjuncts(not_(part))) for part in certain)


def is_scalar(schema: Formula) -> bool:
    return view(schema, "array") is FALSE and view(schema, "object") is FALSE


class Case(NamedTuple):
    """A way to add a member: a schema for its value, and the formula left for the members after it."""

    value: Formula
    rest: Formula


@memo
def keys_in(formula: Formula) -> frozenset[Key]:
    """The keys that a formula speaks of. None among them means that it may speak of any."""
    return frozenset(fact.key if isinstance(fact, Member) else None for fact, _ in facts(formula))


def outcomes(start: Case, key: Key, key_fits: frozenset[Formula], disjoint: bool) -> list[Case]:
    """The ways to add a member, given what is asked of it so far. If `disjoint`, no scalar belongs to two of them.

    Each schema that the rules test the member against splits every case in two: it fits, or it fails.
    """
    touched = [rule for rule in conjuncts(start.rest) if not keys_in(rule).isdisjoint((key, None))]
    untouched = [rule for rule in conjuncts(start.rest) if keys_in(rule).isdisjoint((key, None))]
    tests = _tests_of_member(touched, key, key_fits)
    if not tests:
        return [start]
    cases = [Case(start.value, and_(*touched))]
    for schema, uses in tests.items():
        split = [new for case in cases for new in _split(case, schema, tuple(uses), disjoint)]
        cases = list(dict.fromkeys(split))[:MAX_OUTCOMES]  # dropping a case only narrows what is generated
    cases = [Case(case.value, and_(*untouched, case.rest)) for case in cases]
    return [case for case in cases if case.rest is not FALSE]


def _tests_of_member(rules: list[Formula], key: Key, key_fits: frozenset[Formula]) -> dict[Formula, list[Use]]:
    """Each schema that the member's value is tested against, with the facts that hang on it."""
    tests: dict[Formula, list[Use]] = {}
    # Facts that must hold come first: they pin the value down, which leaves fewer cases for the rest.
    for rule in sorted(rules, key=lambda rule: len(facts(rule)) > 1):
        for fact, holds in facts(rule):
            if isinstance(fact, Member | AtLeast) and fact.applies_to(key, key_fits):
                tests.setdefault(_unsigned(fact.schema), []).append((fact, holds))
    return tests


def _unsigned(schema: Formula) -> Formula:
    """A schema and its negation are one test."""
    return not_(schema) if isinstance(schema, Not) or schema is FALSE else schema


@memo
def _split(case: Case, schema: Formula, uses: tuple[Use, ...], disjoint: bool) -> list[Case]:
    """The cases in which the member does and does not fit `schema`, the one that asks less of it first.

    Under "at least one item is 0", an item that fits leaves no rule, and one that fails leaves the rule as it was. To
    fail is never an advantage there. So the second case need not demand "not 0": a 0 that is written under it merely
    goes uncounted. That spares a negation, which would narrow what can be generated. In general, negation sits only on
    facts, so a side that helps no fact leaves the stricter rules, and any value may be written under it.
    """
    if_fits, if_fails = _after_member(case.rest, schema, uses), _after_member(case.rest, not_(schema), uses)
    if schema is TRUE or if_fits is if_fails:  # the test makes no difference
        return [Case(case.value, if_fits)] if if_fits is not FALSE else []
    fitting, failing = Case(and_(case.value, schema), if_fits), Case(and_(case.value, not_(schema)), if_fails)
    sides = [side for side in (fitting, failing) if side.rest is not FALSE]
    if len(sides) == 2:
        sides = [side for side in sides if not is_void(side.value)]
    if disjoint and is_scalar(case.value):  # to negate the schema of an array or an object would lose many texts
        return sides
    advantages = set()
    for fact, should_hold in uses:
        # A fact asks its member to fit either `schema` or the negation of it.
        for_fact, against_fact = (fitting, failing) if fact.schema is schema else (failing, fitting)
        advantages.add(for_fact if should_hold else against_fact)
    unenforced = [Case(case.value, side.rest) for side in sides if side not in advantages]
    return unenforced + [side for side in sides if side in advantages]


def _after_member(rules: Formula, known: Formula, uses: tuple[Use, ...]) -> Formula:
    """The rules after a member that fits `known`. A `Member` becomes true or false, and an `AtLeast` counts down."""
    verdicts: dict[Fact, Formula] = {}
    for fact, _ in uses:
        if isinstance(fact, Member):
            verdicts[fact] = TRUE if fact.schema is known else FALSE
        elif fact.schema is known:
            verdicts[fact] = fact.one_fewer()
    return rewrite(rules, lambda fact, holds: signed(verdicts[fact], holds) if fact in verdicts else None)
