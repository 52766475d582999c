"""Values that must not repeat: the keys of an object, and items under `uniqueItems`.

No regular expression can say that, so this term carries what has been written. While a value is being written it
follows `taken`, the spellings of the earlier values, and it dies if it ends on one of them.
"""

from collections.abc import Iterable
from typing import Protocol

from minigen.automata.charset import Charset
from minigen.automata.terms import EMPTY, EPSILON, Term, any_of, derive, first_sets


class Sequel(Protocol):
    """What comes after a distinct value, up to the end of its array or object."""

    def after(self, text: bytes | None) -> Term:
        """The rest, given the value's text. With None, the rest as if that value were still free to use."""

    def values_in(self, rest: bytes) -> Term:
        """Every spelling of the distinct values in a text that starts with a match of `after(None)`."""


class Distinct(Term):
    """The rest of a `value` that is not `taken`, and then its sequel. `text` is the part already written."""

    def __init__(self, value: Term, taken: Term, text: bytes, sequel: Sequel) -> None:
        self.value, self.taken, self.text, self.sequel = value, taken, text, sequel
        self.min_length = value.min_length + 1

    def step(self, symbol: int) -> Term:
        value = derive(self.value, symbol)
        longer = EMPTY
        if value is not EMPTY:
            text = self.text + bytes([symbol])
            longer = distinct(value, derive(self.taken, symbol), text, self.sequel)
        return any_of(longer, derive(self.ended(), symbol)) if self.value.nullable else longer

    def first_sets(self) -> Iterable[Charset]:
        return first_sets(self.value) | first_sets(self.taken) | first_sets(self.ended())

    def ended(self) -> Term:
        """What follows if the value ends here, as a number may at any digit."""
        return self.sequel.after(self.text) if self.value.nullable and not self.taken.nullable else EMPTY


def distinct(value: Term, taken: Term, text: bytes, sequel: Sequel) -> Term:
    if value is EPSILON:
        return EMPTY if taken.nullable else sequel.after(text)
    return EMPTY if value is EMPTY else Distinct(value, taken, text, sequel)
