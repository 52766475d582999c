"""Anchors, word boundaries and lookaheads, turned into plain terms.

An assertion consumes nothing; it tests its neighbours. The parser writes it as a symbol of its own, and `before`
then removes it, working from the right: given what must follow a piece, it says what must match at its start.
Looking ahead is an intersection. Looking back needs only the kind of the previous character, so "what must follow"
is one term for each kind.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from minigen.automata.boolean import all_of, length, negate
from minigen.automata.parts import in_any_part
from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.terms import ANYTHING, EMPTY, EPSILON, Or, Term, any_of, cat, chars, literals, sequence

NEWLINE = charset.of("\n")


class Rest(NamedTuple):
    """What the rest of the text must match, by what came just before it."""

    at_start: Term
    after_newline: Term
    after_word: Term
    after_other: Term

    @classmethod
    def always(cls, term: Term) -> "Rest":
        return cls(term, term, term, term)


@dataclass(eq=False)
class Assertion(Term):
    """One symbol that no real text holds. It marks a place where `condition` must be met."""

    condition: Rest


TEXT_START = Rest(ANYTHING, EMPTY, EMPTY, EMPTY)
LINE_START = Rest(ANYTHING, ANYTHING, EMPTY, EMPTY)
TEXT_END = Rest.always(EPSILON)
LAST_LINE_END = Rest.always(literals("", "\n"))
LINE_END = Rest.always(any_of(EPSILON, cat(chars(NEWLINE), ANYTHING)))


def boundary(word: Charset, is_there: bool) -> Rest:
    r"""`\b` or `\B`, where `word` holds the word characters. As in `re`, `\B` fails on the empty text."""
    starts_word = cat(chars(word), ANYTHING)
    starts_other = negate(starts_word)
    if is_there:
        return Rest(starts_word, starts_word, starts_other, starts_word)
    return Rest(all_of(length(1), starts_other), starts_other, starts_word, starts_other)


@in_any_part
def has_assertion(piece: Term) -> bool:
    """A Repeat never has one, as the parser writes such repeats out."""
    return isinstance(piece, Assertion)


def before(piece: Term, rest: Rest, word: Charset) -> Rest:
    if not has_assertion(piece):
        return _before_plain(piece, rest, word)
    if isinstance(piece, Assertion):
        return Rest(*map(all_of, rest, piece.condition))
    if isinstance(piece, Or):
        return Rest(*map(any_of, *(before(option, rest, word) for option in piece.parts)))
    runs = [(asserts, list(parts)) for asserts, parts in itertools.groupby(sequence(piece), has_assertion)]
    for asserts, parts in reversed(runs):
        for part in reversed(parts) if asserts else [cat(*parts)]:
            rest = before(part, rest, word)
    return rest


def _before_plain(piece: Term, rest: Rest, word: Charset) -> Rest:
    if len(set(rest)) == 1:
        return Rest.always(cat(piece, rest.at_start))
    if len(set(rest[1:])) == 1:
        consumed = cat(all_of(piece, length(1)), rest.after_other)
    else:
        other = charset.complement(charset.union(word, NEWLINE))
        by_last_character = [all_of(piece, cat(ANYTHING, chars(last))) for last in (NEWLINE, word, other)]
        consumed = any_of(*map(cat, by_last_character, rest[1:]))
    return Rest(*(any_of(consumed, term) if piece.nullable else consumed for term in rest))


def lookahead(body: Term, word: Charset, positive: bool) -> Term:
    condition = before(body, Rest.always(ANYTHING), word)
    return Assertion(condition if positive else Rest(*map(negate, condition)))


def whole_text(piece: Term, word: Charset) -> Term:
    return before(piece, TEXT_END, word).at_start


def anywhere(piece: Term, word: Charset) -> Term:
    return before(ANYTHING, before(piece, Rest.always(ANYTHING), word), word).at_start
