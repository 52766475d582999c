"""Terms that are written out only when a text reaches them. This is how a schema or a grammar can contain itself."""

import math
from collections.abc import Iterable

from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.dfa import transitions
from minigen.core.memo import memo
from minigen.core.terms import EMPTY, EPSILON, Term, any_of, cat, chars, derive, exactly, first_sets


class WithSubsets(Term):
    """A term that knows where its short matches are."""

    max_dead_ends: float = math.inf  # after meeting more than this, a search tries no further subset

    def subsets(self) -> Iterable[Term]:
        """Subsets of this term to look for a short match in, the most promising first."""
        raise NotImplementedError


class Lazy(WithSubsets):
    """A subclass sets `nullable` and `min_length` itself, and must not start with itself."""

    min_parts = 1  # that it has once all of it is written out, for those who would rather not find out

    def expand(self) -> Term:
        raise NotImplementedError

    def subsets(self) -> Iterable[Term]:
        return [expansion(self)]

    def step(self, symbol: int) -> Term:
        return derive(expansion(self), symbol)

    def first_sets(self) -> Iterable[Charset]:
        return first_sets(expansion(self))


@memo
def expansion(term: Lazy) -> Term:
    return term.expand()


class WithoutPrefix(Lazy):
    def __init__(self, term: Term, text: bytes) -> None:
        self.term, self.text = term, text
        self.nullable, self.min_length = term.nullable, term.min_length

    def expand(self) -> Term:
        first, rest = self.text[:1], self.text[1:]
        other_bytes = charset.complement(charset.span(first[0], first[0]))
        leaving = [
            cat(chars(charset.intersection(symbols, other_bytes)), after) for symbols, after in transitions(self.term)
        ]
        staying = cat(exactly(first), without_prefix(derive(self.term, first[0]), rest))
        return any_of(EPSILON if self.nullable else EMPTY, *leaving, staying)

    def __str__(self) -> str:
        return f"(?!{exactly(self.text)}){self.term}"


def without_prefix(term: Term, text: bytes) -> Term:
    """The matches of a term over bytes that do not start with `text`. Unlike `negate`, this suits recursive terms."""
    if not text:
        return EMPTY
    return term if derive(term, text[0]) is EMPTY else WithoutPrefix(term, text)


def with_space_dropped(term: Term) -> Term:
    """For a decoder that drops one leading space: one more may come, and must where the text starts with one."""
    return any_of(cat(exactly(b" "), term), without_prefix(term, b" "))
