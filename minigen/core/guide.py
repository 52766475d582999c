"""From a term to a mask: which tokens may come next.

A guide has no position. A state is a term over bytes, an immutable value that each request keeps for itself, so
any number of requests can share one guide. This plain one tries every token, and assumes that each byte has one.
"""

from minigen.core.memo import allowance, memo
from minigen.core.regex import Parser
from minigen.core.terms import EMPTY, EPSILON, Term, follow
from minigen.core.utf8 import to_bytes
from minigen.core.vocabulary import Vocabulary


def regex_term(source: str) -> Term:
    """The UTF-8 texts that match a regular expression."""
    return to_bytes(Parser(source).parse())


class PlainGuide:
    def __init__(self, term: Term, vocabulary: Vocabulary) -> None:
        self.start = term
        self.vocabulary = vocabulary

    @memo
    def mask(self, state: Term) -> bytes:
        """One byte for each token: 1 if it is allowed."""
        allowance.spend(len(self.vocabulary))
        return bytes(self.advance(state, token) is not None for token in range(len(self.vocabulary)))

    def advance(self, state: Term, token: int) -> Term | None:
        """The state after a token, or None if no match goes on with it. An end id needs a complete text."""
        if token in self.vocabulary.eos_ids:
            return EPSILON if state.nullable else None
        text = self.vocabulary.tokens[token]
        following = follow(state, text) if text else EMPTY  # a special token has no text
        return None if following is EMPTY else following

    def is_finished(self, state: Term) -> bool:
        """Whether the text is complete, and nothing can follow it."""
        return state is EPSILON
