"""An object's alternatives: which of them get keys of their own, and which a `oneOf` must keep apart."""

import collections
import itertools

from minigen.core.memo import memo
from minigen.schema.formulas import (
    TRUE,
    Constants,
    Fact,
    Formula,
    Not,
    Some,
    and_,
    conjuncts,
    disjuncts,
    facts,
    not_,
    or_,
    rewrite,
    signed,
)
from minigen.schema.logic import TYPES, AtLeast, Declares, ExactlyOne, Key, Member, is_void, view

MAX_BRANCHES = 64
MAX_BRANCHING_RULES = 6

Tag = frozenset[tuple[str, str]]  # constants, each as its type and its text


class Unconditional:
    """What a formula asks of single members, whichever of its alternatives hold."""

    def __init__(self, formula: Formula) -> None:
        self.required: set[Key] = set()
        self.named: dict[Key, Formula] = {}
        self.forbidden: list[AtLeast] = []
        for part in conjuncts(formula):
            if isinstance(part, Member):
                self.named[part.key] = and_(self.named.get(part.key, TRUE), part.schema)
                self.required.update([] if part.at_end else [part.key])
            elif isinstance(part, Not) and isinstance(part.fact, AtLeast) and part.fact.count == 1:
                self.forbidden.append(part.fact)

    def schema(self, key: Key) -> Formula:
        limits = [not_(fact.schema) for fact in self.forbidden if fact.applies_to(key, frozenset())]
        return and_(self.named.get(key, TRUE), *limits)

    def clashes_with(self, other: "Unconditional") -> bool:
        """Whether together they plainly require a key that no value fits."""
        required = other.required | self.required.intersection(self.required if other.forbidden else other.named)
        return any(is_void(and_(self.schema(key), other.schema(key))) for key in required)


def without_needless_exclusions(rules: Formula) -> Formula:
    """Drop each "and not that branch" of a oneOf that a required key already guarantees."""
    ours = Unconditional(rules)
    exclusions = [rule for rule in conjuncts(rules) if isinstance(rule, Some)]
    needless = {rule for rule in exclusions if ours.clashes_with(Unconditional(not_(rule)))}
    return and_(*[rule for rule in conjuncts(rules) if rule not in needless])


def branches_of(formula: Formula) -> list[Formula]:
    """Multiply out the alternatives that have properties of their own, so that each keeps its keys and order."""
    return _multiplied(_without_one_ofs(formula, frozenset()))


def _multiplied(formula: Formula) -> list[Formula]:
    if isinstance(formula, Some):
        return [branch for part in formula.parts for branch in _multiplied(part)]
    alternatives = [part for part in conjuncts(formula) if isinstance(part, Some)]
    branching = [part for part in alternatives if sum(map(_has_properties, part.parts)) > 1]
    if not 0 < len(branching) <= MAX_BRANCHING_RULES:
        return [formula]
    choices, count = [], 1
    for part in conjuncts(formula):
        options = _multiplied(part) if part in branching else [part]
        if count > 1 and count * len(options) > MAX_BRANCHES:
            options = [part]
        choices.append(options)
        count *= len(options)
    return [and_(*chosen) for chosen in itertools.product(*choices)]


def _has_properties(formula: Formula) -> bool:
    return any(isinstance(fact, Declares) and fact.keyword == "properties" for fact, _ in facts(formula))


@memo
def _without_one_ofs(formula: Formula, required: frozenset[Key]) -> Formula:
    if not any(isinstance(fact, ExactlyOne) for fact, _ in facts(formula)):
        return formula
    required = required.union(Unconditional(formula).required)

    def written_out(fact: Fact, holds: bool) -> Formula | None:
        if not isinstance(fact, ExactlyOne):
            return None
        branches = [_without_one_ofs(branch, required) for branch in fact.branches]
        return signed(exactly_one(branches, _tags(branches, required)), holds)

    return rewrite(formula, written_out)


def exactly_one(branches: list[Formula], tags: list[Tag | None]) -> Formula:
    """One branch, and none that overlaps it. Two branches whose tags have nothing in common cannot overlap."""
    untagged = [index for index, tag in enumerate(tags) if tag is None]
    by_constant = collections.defaultdict(list)
    for index, tag in enumerate(tags):
        for constant in tag or ():
            by_constant[constant].append(index)
    options = []
    for index, tag in enumerate(tags):
        overlapping = set(range(len(tags))) if tag is None else set(untagged).union(*map(by_constant.__getitem__, tag))
        options.append(and_(branches[index], *[not_(branches[other]) for other in sorted(overlapping - {index})]))
    return or_(*options)


def _tags(branches: list[Formula], required: frozenset[Key]) -> list[Tag | None]:
    """Each branch's constants for the required key that tells the most branches apart."""
    by_key: dict[Key, dict[int, Tag]] = collections.defaultdict(dict)
    for index, branch in enumerate(branches):
        unconditional = Unconditional(branch)
        for key, schema in unconditional.named.items():
            if (key in unconditional.required or key in required) and (tag := _constants_of(schema)):
                by_key[key][index] = tag
    best = max(by_key.values(), key=lambda tags: len(set(tags.values())), default={})
    return [best.get(index) for index in range(len(branches))]


def _constants_of(schema: Formula) -> Tag | None:
    found: set[tuple[str, str]] = set()
    for kind in TYPES:
        for option in disjuncts(view(schema, kind)):
            listed = next(iter(conjuncts(option)), TRUE)
            if isinstance(listed, Constants):
                found.update((kind, text) for text in listed.texts)
            elif kind == "null":
                found.add((kind, "null"))
            else:
                return None
    return frozenset(found)
