"""Looking inside the terms that are made of other terms: sequences, choices and repeats."""

from collections.abc import Callable

from minigen.core.memo import memo
from minigen.core.terms import Cat, Or, Repeat, Term, any_of, cat, repeat, sequence


def parts_of(term: Term) -> list[Term]:
    match term:
        case Cat():
            return sequence(term)
        case Or():
            return list(term.parts)
        case Repeat():
            return [term.body]
    return []


def with_parts(term: Term, parts: list[Term]) -> Term:
    """A term of the same kind, with other parts."""
    if isinstance(term, Repeat):
        return repeat(parts[0], term.low, term.high)
    return cat(*parts) if isinstance(term, Cat) else any_of(*parts)


def in_any_part(test: Callable[[Term], bool]) -> Callable[[Term], bool]:
    """From a test of one term to a test of whether it, or a part at any depth, passes."""

    @memo
    def holds(term: Term) -> bool:
        return test(term) or any(map(holds, parts_of(term)))

    return holds
