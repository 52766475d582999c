r"""Counted repeats, such as `.{1,500}`. They make a new state at every character, and each would need its own mask.

So tokens are run through the term without its counts, `.*`, which is the same for all those states. A short token
cannot reach a count, and only the few long ones must be tried against the term itself. On patterns such as
`(\w+\s?){1,50}` this makes masks 2.5 to 7 times cheaper. The cost is one pass over the term for each state.
"""

import math
from typing import NamedTuple

from minigen.automata.boolean import And, all_of, max_length
from minigen.automata.parts import parts_of, with_parts
from minigen.core.memo import memo
from minigen.core.terms import Cat, Chars, Or, Repeat, Term, any_of, cat, repeat, sequence

SHORT = 16  # characters. About one token in a hundred has more.
MAX_NEIGHBOURS = 8  # that an option is compared with, which keeps the cost of a large union linear


class Uncounted(NamedTuple):
    """A superset of a term, and the texts on which the two agree."""

    term: Term
    low: int  # a text that the superset matches is a real match if it has at least this many characters,
    high: float  # and at most this many
    exact_for: float  # about a start of up to this many characters, the two agree on whether it can go on


def without_counts(text: Term) -> Uncounted:
    """Drop each upper count that a short token cannot reach, and cap each lower count at just above a short token.

    `[a-z]{2,64}@x{1,3}` becomes `[a-z]{2,}@x{1,3}`, which is right up to 64 characters. `a{40}b` becomes `a{17,}b`,
    and so does `a{39}b`, the next state: within 16 characters, nothing tells the three apart. A term that is just one
    repeated character, as `.{1,3}` is, loses both counts, since a token's length decides them.
    """
    if isinstance(text, Repeat) and isinstance(text.body, Chars):  # its counts are those of the characters
        return Uncounted(repeat(text.body), text.low, text.high, math.inf)
    least_to_drop = min(SHORT + 1, max_length(text))  # a small count goes too, if it bounds the whole text
    high = exact_for = math.inf

    def widened(term: Term, is_condition: bool) -> Term:
        nonlocal high, exact_for
        if not _has_counts(term):
            return term
        if isinstance(term, And):
            return all_of(*[widened(part, is_condition=True) for part in term.parts])
        if not isinstance(term, Repeat) or term.high < least_to_drop:
            return with_parts(term, [widened(part, is_condition) for part in parts_of(term)])
        high, low = min(high, term.high), term.low
        # Under an And the lower count stays: a shorter repeat could meet the other conditions where this one cannot.
        if low > SHORT + 1 and not is_condition:
            low, exact_for = SHORT + 1, SHORT
        return repeat(widened(term.body, is_condition), low)

    superset = merged(widened(text, is_condition=False))
    return Uncounted(superset, 0, high, exact_for)


@memo
def _has_counts(term: Term) -> bool:
    is_counted = isinstance(term, Repeat) and (term.high < math.inf or term.low > SHORT)
    return is_counted or any(map(_has_counts, term.parts if isinstance(term, And) else parts_of(term)))


@memo
def leaves(term: Term) -> frozenset[Term]:
    """The terms in it that are made of no others."""
    parts = term.parts if isinstance(term, And) else parts_of(term)
    return frozenset().union(*map(leaves, parts)) if parts else frozenset([term])


def merged(term: Term) -> Term:
    """`x r{0,8} | x r{0,9}` as `x r{0,9}`. Or `(\\S+\\s*){1,100}` would gain an option at each character."""
    if isinstance(term, Cat) and isinstance(term.head, Or | And):
        return cat(merged(term.head), term.tail)
    return _merged_parts(term) if isinstance(term, Or | And) and _has_counts(term) else term


@memo
def _merged_parts(term: Or | And) -> Term:
    if isinstance(term, And):
        return all_of(*map(merged, term.parts))
    alike: dict[tuple[object, ...], list[list[Term]]] = {}  # the options that differ only in their counts
    for option in term.parts:
        parts = list(map(merged, sequence(option)))
        earlier = alike.setdefault(tuple((part.body,) if isinstance(part, Repeat) else part for part in parts), [])
        for other in earlier[-MAX_NEIGHBOURS:]:
            if union := _union(parts, other):
                parts = union
                earlier.remove(other)
        earlier.append(parts)
    return any_of(*[cat(*parts) for options in alike.values() for parts in options])


def _union(ours: list[Term], theirs: list[Term]) -> list[Term] | None:
    """The two sequences as one, if one of them holds the other, or if they differ in a single count with no gap.

    `a{1,2}b` and `a{3,5}b` give `a{1,5}b`. But `a{1,2}b{1,2}` and `a{3,5}b{3,5}` give none, as that would add `ab{5}`.
    """
    union, gaps = list(ours), []
    for index, (one, other) in enumerate(zip(ours, theirs)):
        if isinstance(one, Repeat) and isinstance(other, Repeat) and one is not other:
            union[index] = repeat(one.body, min(one.low, other.low), max(one.high, other.high))
            gaps.append(max(one.low, other.low) > min(one.high, other.high) + 1)
    return union if gaps == [False] or union in (ours, theirs) else None
