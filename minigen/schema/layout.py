"""Which keys an array or an object may be written with. An array's keys are the indexes of its prefix.

A key that some rule names has a position in the layout, and a set of such keys is an integer with a bit for each.
One more bit, `others`, stands for all the free keys, which no rule names. What has been written so far comes down to
two values: the keys that are `left`, and the `rules` that the remaining members must satisfy.

A rule joins `rules` only when the first of its keys is written, so a step costs time in the rules that are under way.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from minigen.automata.completions import ANY_BYTES
from minigen.automata.encoding import Encoding
from minigen.core.interned import Interned
from minigen.core.memo import memo
from minigen.core.terms import derive_all
from minigen.schema.branches import Unconditional, branches_of, without_needless_exclusions
from minigen.schema.formulas import (
    FALSE,
    TRUE,
    UNKNOWN,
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
    power_set,
    rewrite,
)
from minigen.schema.logic import MAX_OUTCOMES, AtLeast, Case, Declares, Key, Member, Pattern, keys_in, outcomes, view
from minigen.schema.strings import string_term

# Past these limits, which docs/limits.md states, fewer texts are generated.
MAX_KEY_CLASSES = 32
MAX_DISPUTED_TESTS = 4
MAX_OVERLAPPING_KEYS = 6  # each may double the number of states that are followed side by side
MAX_UNORDERED_KEYS = 256  # required ones; each that is offered needs a completion of its own

Keys = int  # a bit for each position
KeyFits = frozenset[Formula]  # a class of free keys: those of the rules' tests of a key that they pass
NextKey = int | KeyFits  # the next key: a position, or a class of free keys


class Layout(metaclass=Interned):
    """The keys after the first `declared` are named only under a negation, and are written only to meet a rule.

    The `ordered` keys come in the order of their positions. A free key must satisfy the formula `free_keys`.
    """

    def __init__(
        self, rules: Formula, keys: tuple[Key, ...], declared: int, ordered: frozenset[Key], free_keys: Formula
    ) -> None:
        self.keys, self.free_keys = keys, free_keys
        self.position_of = {key: position for position, key in enumerate([*keys, None])}
        self.others, self.everything = 1 << len(keys), (2 << len(keys)) - 1
        self.unconditional = Unconditional(rules)
        self.required, self.ordered = self.bits(self.unconditional.required), self.bits(ordered)
        self.declared = self.bits(keys[:declared]) | self.others | self.required  # a negation may require a key

        compound = [rule for rule in conjuncts(rules) if not isinstance(rule, Member)]  # `unconditional` has the rest
        counts = [(fact, holds) for rule in compound for fact, holds in facts(rule) if isinstance(fact, AtLeast)]
        self.key_tests = tuple({fact.keys: None for fact, _ in counts if fact.keys is not TRUE})
        self.wants_members = any(holds for _, holds in counts)

        self.first_rules = and_(*[rule for rule in compound if not _can_wait(rule)])
        self._waiting: dict[Key, list[Formula]] = {}
        for rule in filter(_can_wait, compound):
            for key in keys_in(rule):
                self._waiting.setdefault(key, []).append(rule)

        named = frozenset().union(*map(keys_in, compound))
        self._needs_disjoint_cases = len(named) > MAX_OVERLAPPING_KEYS
        # The keys that a completion may have a reason to write.
        self.useful = self.everything if self.wants_members else self.required | self.bits(named) | self.others
        self._ties = [self.keys_of(rule) for rule in compound if not _is_about_each_member(rule)]

    def bits(self, keys: Iterable[Key]) -> Keys:
        return sum(1 << self.position_of[key] for key in keys)

    @memo
    def keys_of(self, rule: Formula) -> Keys:
        return self.everything if None in keys_in(rule) else self.bits(keys_in(rule))

    def may_end(self, left: Keys, rules: Formula) -> bool:
        return rules.at_end and not left & self.required

    def without(self, key: NextKey, left: Keys) -> Keys:
        """What is left after a member. The free keys are never used up."""
        return left & ~(1 << key) if isinstance(key, int) else left

    def offered(self, left: Keys, rules: Formula) -> Iterator[NextKey]:
        """The keys that may come next in an object: all that are left, but of the ordered ones only the first."""
        held_back = without_first(left & self.ordered)
        offered = left & ~held_back
        return self._choices(offered & self.declared if rules.at_end else offered)

    def helpful(self, left: Keys, rules: Formula) -> Iterator[NextKey]:
        """Keys of which one has to come before the object can end, the most promising first.

        That is the first required key. Once those are written, take the simplest rule that is not met, and its
        simplest option first: "a and b, or else c" gives c, a, b.
        """
        if required := left & self.required:
            yield first_of(required)
            return
        rule = min([rule for rule in conjuncts(rules) if not rule.at_end], key=_size)
        for option in sorted(disjuncts(rule), key=_size):
            for fact, holds in facts(option):
                if holds and not fact.at_end:
                    keys = self._choices(left & self.keys_of(fact))
                    yield from (key for key in keys if any(helps(case, rules) for case in self.cases(key, left, rules)))

    def _choices(self, keys: Keys) -> Iterator[NextKey]:
        if keys & self.others:
            yield from self.key_classes
        keys &= ~self.others
        while keys:
            yield first_of(keys)
            keys = without_first(keys)

    def cases(self, key: NextKey, left: Keys, rules: Formula) -> list[Case]:
        """The ways to add a member with this key."""
        if not isinstance(key, int):
            return self._free_cases(key, rules)
        waiting = self._waiting.get(self.keys[key], ())
        starting = [rule for rule in waiting if not self.keys_of(rule) & ~left]  # none of their keys is written yet
        return self._named_cases(self.keys[key], and_(rules, *starting) if starting else rules)

    @memo
    def _free_cases(self, fits: KeyFits, rules: Formula) -> list[Case]:
        return outcomes(Case(TRUE, rules), None, fits, self._needs_disjoint_cases)

    @memo
    def _named_cases(self, key: Key, rules: Formula) -> list[Case]:
        r"""Validators may dispute a test of the key itself: is "é" in `^\w$`? A case must then be right for them all.

        So each set of verdicts gives its own cases, and a member must belong to one case of each.
        """
        start = Case(self.unconditional.named.get(key, TRUE), rules)
        passed = frozenset(test for test in self.key_tests if _passes(key, test))
        disputed = [test for test in self.key_tests if test not in passed and not _passes(key, not_(test))]
        if start.value is FALSE or len(disputed) > MAX_DISPUTED_TESTS:
            return []
        verdicts = (passed.union(also_passed) for also_passed in power_set(disputed))
        return functools.reduce(_in_both, [outcomes(start, key, fits, self._needs_disjoint_cases) for fits in verdicts])

    @functools.cached_property
    def key_classes(self) -> dict[KeyFits, Formula]:
        """The tests that a free key may pass together, each with the formula of the keys that pass just those."""
        classes: list[tuple[KeyFits, Formula]] = [(frozenset(), self.free_keys)] if self.free_keys is not FALSE else []
        for test in self.key_tests:
            formula = view(test, "string")
            split = [(fits, and_(keys, not_(formula))) for fits, keys in classes]
            split += [(fits | {test}, and_(keys, formula)) for fits, keys in classes]
            possible = [(fits, keys) for fits, keys in split if ANY_BYTES.inside[Encoding.JSON].of(string_term(keys))]
            classes = sorted(possible, key=lambda key_class: len(key_class[0]))[:MAX_KEY_CLASSES]
        return dict(classes)

    @functools.cached_property
    def partitions(self) -> list[Keys]:
        """Ways to cut the keys in two, so that each part can be completed by itself. The coarsest comes first.

        Keys that rules tie together form a group, and no partition goes through one. The groups are numbered in the
        order in which they may be written, and one part holds those with a 1 at some place of their binary number. For
        the four groups a, b, c, d, those parts are {c, d} and then {b, d}.
        """
        singles = [1 << key for key in self._choices(self.useful) if isinstance(key, int)] + [self.others]
        tied = _merged(map(self._with_keys_between, _merged(self._ties)))
        in_a_group = sum(tied)
        groups = tied + [key for key in singles if not key & in_a_group]
        groups.sort(key=lambda group: group & (self.ordered | self.others))  # the free keys and the brace come last
        places = reversed(range(len(groups).bit_length()))
        return [sum(group for number, group in enumerate(groups) if number >> place & 1) for place in places]

    def _with_keys_between(self, group: Keys) -> Keys:
        """A group is written in one piece, so it takes in the ordered keys that must stand between its own."""
        if not (ordered := group & self.ordered):
            return group
        from_first_to_last = (1 << ordered.bit_length()) - (1 << first_of(ordered))
        return group | (self.ordered & from_first_to_last)


def first_of(keys: Keys) -> int:
    """The lowest position. In two's complement, `keys & -keys` is the lowest bit alone."""
    return (keys & -keys).bit_length() - 1


def without_first(keys: Keys) -> Keys:
    return keys & (keys - 1)


def helps(case: Case, before: Formula) -> bool:
    """Whether a member decides a fact that the rules want to hold, or counts toward one."""
    return any(holds and (fact, holds) not in facts(case.rest) for fact, holds in facts(before))


def _size(rule: Formula) -> int:
    return len(facts(rule))


def _can_wait(rule: Formula) -> bool:
    """Whether a rule is met for as long as none of its named keys is written."""
    return rule.at_end and None not in keys_in(rule)


def _is_about_each_member(rule: Formula) -> bool:
    """Like `additionalProperties`, which judges each member by itself, and unlike `maxProperties`."""
    return isinstance(rule, Not) and isinstance(rule.fact, AtLeast) and rule.fact.count == 1


def _merged(groups: Iterable[Keys]) -> list[Keys]:
    """Join the groups that share a key."""
    disjoint: list[Keys] = []
    for group in groups:
        touching = sum(other for other in disjoint if other & group)
        disjoint = [other for other in disjoint if not other & group] + [group | touching]
    return disjoint


def _in_both(ours: list[Case], theirs: list[Case]) -> list[Case]:
    both = [Case(*map(and_, one, other)) for one, other in itertools.product(ours, theirs)]
    return [case for case in both if case.rest is not FALSE][:MAX_OUTCOMES]


def _passes(key: Key, test: Formula) -> bool:
    return derive_all(string_term(view(test, "string")), map(ord, str(key))).nullable


def _named_in(rules: Formula) -> dict[Key, None]:
    named: dict[Key, None] = {}
    for fact, _ in facts(rules):
        if isinstance(fact, Member | AtLeast):
            named |= dict.fromkeys([fact.key] if isinstance(fact, Member) else fact.skipped)
    return named


def array_layout(rules: Formula) -> Layout:
    prefix = 1 + max((key for key in _named_in(rules) if isinstance(key, int)), default=-1)
    return Layout(rules, tuple(range(prefix)), prefix, frozenset(range(prefix)), TRUE)


@memo
def object_layouts(formula: Formula, extra_keys: bool, any_order: bool) -> list[Layout]:
    """One for each branch that has keys of its own."""
    outside = _declared(conjuncts(formula))
    optional = set(outside.get("properties", ())).difference(outside.get("required", ()))  # whatever a branch says
    found = []
    for branch in branches_of(formula):
        declared = _declared(fact for fact, _ in facts(branch))
        properties, required = declared.get("properties", []), declared.get("required", [])
        rules = without_needless_exclusions(rewrite(branch, _only_rules))
        own: dict[Key, None] = dict.fromkeys([*properties, *required, *declared.get("dependencies", ())])
        keys = tuple(own | _named_in(rules))
        if rules is FALSE:
            continue
        ordered = frozenset(Unconditional(rules).required.intersection(required) - optional)
        if any_order and len(ordered) <= MAX_UNORDERED_KEYS:
            ordered = frozenset()
        if extra_keys or "additionalProperties" in declared or declared.keys() <= {"required", "dependencies"}:
            found.append(Layout(rules, keys, len(keys), ordered, TRUE))
        else:
            free_keys = or_(*map(Pattern, declared.get("patternProperties", ())))
            found.append(Layout(rules, keys, len(own), ordered, free_keys))
    return found


def _declared(parts: Iterable[Formula]) -> dict[str, list[str]]:
    """The keys that each keyword names. `"properties": {}` declares nothing."""
    declared: dict[str, list[str]] = {}
    for part in parts:
        if isinstance(part, Declares) and (part.keys or part.keyword != "properties"):
            declared.setdefault(part.keyword, []).extend(part.keys)
    return declared


def _only_rules(fact: Fact, _: bool) -> Formula | None:
    if isinstance(fact, Declares):
        return TRUE
    return FALSE if fact is UNKNOWN else None


def min_members(rules: Formula) -> int:
    """How many more members there must be, as far as that is plain."""
    return max((rule.count for rule in conjuncts(rules) if isinstance(rule, AtLeast)), default=0)


def wants_only_more(rules: Formula) -> bool:
    """Whether `min_members` members, each as good as the next one, would meet the rules."""
    most = math.inf
    for rule in conjuncts(rules):
        if isinstance(rule, Some | Member) or (isinstance(rule, AtLeast) and not rule.counts_all):
            return False
        if isinstance(rule, Not) and isinstance(rule.fact, AtLeast) and rule.fact.count > 1:
            most = min(most, rule.fact.count - 1)
    return 1 < min_members(rules) <= most
