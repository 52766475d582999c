"""Which keys an object is written with, and in what order. This is where objects are narrowed.

Named keys come first, in schema order. Any others follow, grouped into classes that no rule tells apart.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from minigen.automata.cache import memo
from minigen.automata.endings import ANY_BYTES
from minigen.automata.spelling import Style
from minigen.automata.terms import ANYTHING, EMPTY, And, Not, Or, Term, all_of, any_of, follow, negate, parts_of
from minigen.schema.logic import (
    MAX_OUTCOMES,
    UNKNOWN,
    AtLeast,
    Declares,
    Key,
    Test,
    facts,
    is_void,
    outcomes,
    rewrite,
    view,
)
from minigen.schema.strings import Pattern, string_term

MAX_BRANCHES = 64
MAX_KEY_CLASSES = 32
MAX_DISPUTES = 4


@dataclass(frozen=True, eq=False)
class Layout:
    keys: tuple[str, ...]
    declared: int  # the keys after this many are named only under a negation, and are written only if needed
    free_keys: Term  # the formula that any other key must fit
    key_tests: tuple[Term, ...]  # the formulas that rules put on keys

    def outcomes_for(self, rules: Term, key: str) -> Sequence[tuple[Term, Term]]:
        """The `outcomes` of a named key. Where validators differ on a test (is é in \\w?), both verdicts must do."""
        fits = frozenset(test for test in self.key_tests if _passes(key, test))
        disputed = [test for test in self.key_tests if test not in fits and not _passes(key, negate(test))]
        cases: Sequence[tuple[Term, Term]] = outcomes(rules, key, fits) if len(disputed) <= MAX_DISPUTES else ()
        for count in range(1, len(disputed) + 1 if cases else 0):
            for also in itertools.combinations(disputed, count):
                pairs = itertools.product(cases, outcomes(rules, key, fits.union(also)))
                cases = [(all_of(one[0], other[0]), all_of(one[1], other[1])) for one, other in pairs][:MAX_OUTCOMES]
        return [(value, rest) for value, rest in cases if rest is not EMPTY]


def _passes(key: str, test: Term) -> bool:
    return follow(string_term(view(test, "string")), map(ord, key)).nullable


@memo
def key_classes(layout: Layout) -> list[tuple[frozenset[Term], Term]]:
    """The tests that a free key may fit together, each with the formula of the keys that fit just those."""
    classes: list[tuple[frozenset[Term], Term]] = [(frozenset(), layout.free_keys)]
    for test in layout.key_tests:
        formula = view(test, "string")
        split = [(fits, all_of(keys, negate(formula))) for fits, keys in classes]
        split += [(fits | {test}, all_of(keys, formula)) for fits, keys in classes]
        possible = [item for item in split if ANY_BYTES.example(string_term(item[1]), Style.JSON) is not None]
        classes = sorted(possible, key=lambda item: len(item[0]))[:MAX_KEY_CLASSES]
    return classes


@memo
def layouts(formula: Term, extra_keys: bool) -> tuple[tuple[Layout, Term], ...]:
    """The ways to lay out an object, each with the formula that its members must satisfy."""
    found = []
    for branch in _branches(formula):
        rules = _without_settled_rivals(rewrite(branch, _only_rules))
        if rules is not EMPTY:
            found.append((_layout(branch, rules, extra_keys), rules))
    return tuple(found)


def tests_in(rules: Term) -> list[Test]:
    return [fact.test for fact, _ in facts(rules) if isinstance(fact, AtLeast)]


def required_keys(parts: Iterable[Term]) -> set[Key]:
    """The keys that some fact among `parts` cannot hold without."""
    needs = [part.test for part in parts if isinstance(part, AtLeast) and part.test.others is EMPTY]
    return {key for test in needs if len(test.named) == 1 for key in test.named}


def _only_rules(fact: Term, _: bool) -> Term | None:
    return ANYTHING if isinstance(fact, Declares) else EMPTY if fact is UNKNOWN else None


def _branches(formula: Term) -> list[Term]:
    """Multiply out the alternatives that have properties of their own, so that each keeps its keys and order."""
    if isinstance(formula, Or):
        return [branch for part in formula.parts for branch in _branches(part)]
    combinations: list[list[Term]] = [[]]
    for part in parts_of(formula, And):
        options = _branches(part) if isinstance(part, Or) and sum(map(_has_properties, part.parts)) > 1 else [part]
        if len(combinations) > 1 and len(combinations) * len(options) > MAX_BRANCHES:
            options = [part]
        if len(options) == 1:
            for chosen in combinations:
                chosen += options
        else:
            combinations = [[*chosen, option] for chosen in combinations for option in options]
    return [all_of(*chosen) for chosen in combinations]


def _has_properties(formula: Term) -> bool:
    return any(isinstance(fact, Declares) and fact.keyword == "properties" for fact, _ in facts(formula))


def _without_settled_rivals(rules: Term) -> Term:
    """Drop each "and not that branch" of a oneOf that a required key already settles, as a discriminator does."""
    parts = parts_of(rules, And)
    firm = [part for part in parts if not isinstance(part, Or)]
    kept = [part for part in parts if not (isinstance(part, Or) and _clash([*firm, *parts_of(negate(part), And)]))]
    return all_of(*kept) if len(kept) < len(parts) else rules


def _clash(parts: list[Term]) -> bool:
    """Whether these facts plainly require a key that no value fits."""
    forbidden = [part.body for part in parts if isinstance(part, Not) and isinstance(part.body, AtLeast)]
    limits = [fact.test for fact in forbidden if fact.count == 1]
    values = (all_of(*[negate(test.schema_for(key, frozenset())) for test in limits]) for key in required_keys(parts))
    return any(map(is_void, values))


def _layout(branch: Term, rules: Term, extra_keys: bool) -> Layout:
    declared: dict[str, list[str]] = {}
    for fact, _ in facts(branch):
        if isinstance(fact, Declares):
            declared.setdefault(fact.keyword, []).extend(fact.keys)
    tests = tests_in(rules)
    own = dict.fromkeys([*declared.get("properties", ()), *declared.get("required", ())])
    keys = tuple(own | {key: None for test in tests for key in test.named if isinstance(key, str)})
    key_tests = tuple({test.keys: None for test in tests if test.keys is not ANYTHING})
    if extra_keys or "additionalProperties" in declared or declared.keys() <= {"required"}:
        return Layout(keys, len(keys), ANYTHING, key_tests)
    return Layout(keys, len(own), any_of(*map(Pattern, declared.get("patternProperties", ()))), key_tests)
