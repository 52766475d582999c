"""What a schema means: for each type of JSON value, a boolean formula over a few kinds of fact.

Formulas are terms, with ANYTHING for true and EMPTY for false, so `allOf`, `anyOf` and `not` are `all_of`, `any_of`
and `negate`. A formula is exact. Only later is each fact, negated or not, narrowed to the texts that are generated,
which is why negation never lets an invalid text in.

Arrays and objects need one fact between them: "at least n members pass this test". `outcomes` takes a formula's
derivative by a member, just as `derive` takes a pattern's by a character.
"""

from collections.abc import Callable

from minigen.automata.cache import memo
from minigen.automata.terms import ANYTHING, EMPTY, And, Combination, Not, Or, Term, all_of, any_of, negate, parts_of

TYPES = ("null", "boolean", "number", "string", "array", "object")
MAX_OUTCOMES = 24

Key = str | int | None  # a property's name, an item's index, or None for a key that no rule names


class Subschema(Term):
    """A schema as a fact about a member. Its formulas are filled in afterwards, so it may refer to itself."""

    def __init__(self, identity: object) -> None:
        self.formulas: dict[str, Term] = {}  # by type; a type that is missing is ruled out


class Unknown(Term):
    """A fact that validators disagree on. Neither it nor its negation is ever relied on."""

    def complement(self) -> Term:
        return self


class Declares(Term):
    """Always true. It carries the keys that `keyword` names, in order, and vanishes under negation."""

    def __init__(self, keyword: str, keys: tuple[str, ...]) -> None:
        self.keyword, self.keys = keyword, keys

    def complement(self) -> Term:
        return EMPTY


class Unique(Term):
    """No two items are equal."""


class Test(Term):
    """A member with a `named` key passes if it fits that schema. Any other must fit both `keys` and `others`."""

    def __init__(self, named: tuple[tuple[Key, Term], ...], others: Term, keys: Term) -> None:
        self.named, self.others, self.keys = dict(named), others, keys

    def schema_for(self, key: Key, key_fits: frozenset[Term]) -> Term:
        if key in self.named:
            return self.named[key]
        return self.others if self.keys is ANYTHING or self.keys in key_fits else EMPTY


class AtLeast(Term):
    """At least `count` more members pass a test. It is not nullable, so a formula is nullable when it may close."""

    def __init__(self, test: Test, count: int) -> None:
        self.test, self.count = test, count


UNKNOWN = Unknown()
UNIQUE = Unique()


def at_least(count: int, others: Term = ANYTHING, keys: Term = ANYTHING) -> Term:
    return AtLeast(Test((), others, keys), count) if count > 0 else ANYTHING


def has(key: str) -> Term:
    return AtLeast(Test(((key, ANYTHING),), EMPTY, ANYTHING), 1)


def every(named: dict[Key, Term], others: Term = ANYTHING, keys: Term = ANYTHING) -> Term:
    """Every member fits its schema: there is not even one that fails it."""
    failing = tuple((key, negate(schema)) for key, schema in named.items())
    return negate(AtLeast(Test(failing, negate(others), keys), 1))


def rewrite(formula: Term, replace: Callable[[Term, bool], Term | None]) -> Term:
    """Put `replace(fact, holds)` in place of each fact (holds) or negated fact. None leaves it as it is."""
    done: dict[Term, Term] = {}

    def visit(term: Term) -> Term:
        if isinstance(term, Combination):
            if term not in done:
                done[term] = (all_of if isinstance(term, And) else any_of)(*map(visit, term.parts))
            return done[term]
        if term is ANYTHING or term is EMPTY:
            return term
        return (replace(term.body, False) if isinstance(term, Not) else replace(term, True)) or term

    return visit(formula)


def without_doubts(formula: Term) -> Term:
    return rewrite(formula, lambda fact, _: EMPTY if fact is UNKNOWN else None)


def signed(term: Term, holds: bool) -> Term:
    return term if holds else negate(term)


@memo
def facts(formula: Term) -> tuple[tuple[Term, bool], ...]:
    """Each fact in a formula, in order, with whether it is to hold."""
    if isinstance(formula, Combination):
        return tuple(dict.fromkeys(found for part in formula.parts for found in facts(part)))
    return ((formula.body, False),) if isinstance(formula, Not) else ((formula, True),)


def view(schema: Term, kind: str) -> Term:
    """The formula that a combination of subschemas puts on values of one type."""
    if isinstance(schema, Subschema):
        return schema.formulas.get(kind, EMPTY)
    return rewrite(schema, lambda fact, holds: signed(view(fact, kind), holds) if isinstance(fact, Subschema) else None)


@memo
def is_void(schema: Term) -> bool:
    """Whether it is plain, without a search, that no value fits."""
    return all(_is_contradiction(view(schema, kind)) for kind in TYPES)


def _is_contradiction(formula: Term) -> bool:
    parts = set(parts_of(formula, And))
    return formula is EMPTY or any(
        isinstance(part, Or) and not facts(part).count((UNKNOWN, True)) and parts.issuperset(map(negate, part.parts))
        for part in parts
    )


@memo
def outcomes(formula: Term, key: Key, key_fits: frozenset[Term]) -> tuple[tuple[Term, Term], ...]:
    """The ways to add a member: each a schema for its value, and the formula left for the members after it."""
    tested: dict[Term, list[tuple[AtLeast, bool]]] = {}
    # Facts that must hold come first: they pin the value down, which leaves fewer cases for the rest.
    for part in sorted(parts_of(formula, And), key=lambda part: isinstance(part, Or)):
        for fact, holds in facts(part):
            if isinstance(fact, AtLeast) and (schema := fact.test.schema_for(key, key_fits)) is not EMPTY:
                tested.setdefault(schema, []).append((fact, holds))
    cases: list[tuple[Term, Term]] = [(ANYTHING, formula)]
    for schema, uses in tested.items():
        split = [case for value, rest in cases for case in _split(value, rest, schema, uses)]
        cases = list(dict.fromkeys(split))[:MAX_OUTCOMES]  # dropping a case only narrows what is generated
    return tuple(cases)


def _split(value: Term, rest: Term, schema: Term, uses: list[tuple[AtLeast, bool]]) -> list[tuple[Term, Term]]:
    """The cases in which the member does and does not fit `schema`, the one that asks less of it first."""
    fewer = {fact: AtLeast(fact.test, fact.count - 1) if fact.count > 1 else ANYTHING for fact, _ in uses}
    counted = rewrite(rest, lambda fact, holds: signed(fewer[fact], holds) if fact in fewer else None)
    if schema is ANYTHING or counted is rest:
        return [(value, counted)] if counted is not EMPTY else []
    fits, fails = all_of(value, schema), all_of(value, negate(schema))
    # If fitting can only help, a member that fits may safely go uncounted; if only harm, the reverse.
    helps, harms = any(holds for _, holds in uses), not all(holds for _, holds in uses)
    cases = [(fits if helps else value, counted, fits), (fails if harms else value, rest, fails)]
    cases = [case for case in cases if case[1] is not EMPTY]
    if len(cases) == 2:
        cases = [case for case in cases if not is_void(case[2])]
    return [case[:2] for case in sorted(cases, key=lambda case: case[0] is not value)]
