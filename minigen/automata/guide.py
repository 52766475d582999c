"""A constraint bound to a vocabulary. A guide has no position: its states are values that the caller keeps."""

import copy
from typing import Self

import mlx.core as mx

from minigen.automata.masks import masker_for
from minigen.automata.terms import EMPTY, Term
from minigen.core.vocabulary import Vocabulary
from minigen.errors import ConstraintError

State = Term


class Guide:
    """Masks for a constraint. Get one from a constraint's `compile`; any number of threads may share it."""

    def __init__(self, start: State, vocabulary: Vocabulary) -> None:
        self.start = start
        self._masker = masker_for(vocabulary)
        if not self._masker.endings.of(start):
            raise ConstraintError("every match needs a byte that this vocabulary has no token for")

    def __deepcopy__(self, _: object) -> Self:
        return self  # a guide never changes, and its tables are large

    def mask(self, state: State) -> mx.array:
        """One boolean for each token: whether it leaves a way to finish. End ids need a complete text."""
        return copy.copy(self._masker.mask(state))  # shares the data, but a write to it cannot reach the cache

    def advance(self, state: State, token: int) -> State:
        """The state after `token`, which the mask must allow. After an end id, only end ids are allowed."""
        following = self._masker.advance(state, token) if 0 <= token < len(self._masker.texts) else EMPTY
        if following is EMPTY:
            raise ConstraintError(f"token {token} is not allowed in this state")
        return following
