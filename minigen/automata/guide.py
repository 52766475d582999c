"""A constraint bound to a vocabulary. A guide has no position: its states are values that the caller keeps."""

import copy
from typing import Self

import mlx.core as mx

from minigen.automata.masks import State, masker_for
from minigen.core.terms import Term
from minigen.core.vocabulary import Vocabulary
from minigen.errors import ConstraintError


class Guide:
    """Masks for a constraint. Get one from a constraint's `compile`; any number of threads may share it."""

    def __init__(self, term: Term, vocabulary: Vocabulary) -> None:
        self._masker = masker_for(vocabulary)
        self.start = self._masker.start(term)
        self._last = b"", mx.array([])  # the same mask often comes many times in a row

    def __deepcopy__(self, _: object) -> Self:
        return self  # a guide never changes, and its tables are large

    def mask(self, state: State) -> mx.array:
        """One boolean for each token: whether it leaves a way to finish. End ids need a complete text."""
        flags, (last_flags, array) = self._masker.mask(state), self._last
        if flags is not last_flags:
            array = mx.array(memoryview(flags).cast("?"))  # type: ignore[arg-type]
            self._last = flags, array
        return copy.copy(array)  # shares the data, but a write to it cannot reach the next caller

    def advance(self, state: State, token: int) -> State:
        """The state after `token`, which the mask must allow. After an end id, only end ids are allowed."""
        following = self._masker.advance(state, token)
        if following is None:
            raise ConstraintError(f"token {token} is not allowed in this state")
        return following
