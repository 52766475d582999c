"""A constraint bound to a vocabulary. A guide has no position: its states are values that the caller keeps."""

import copy
from typing import Self

import mlx.core as mx

from minigen.automata.limits import Recent
from minigen.automata.masks import State, masker_for
from minigen.core.terms import Term
from minigen.core.vocabulary import Vocabulary
from minigen.errors import ConstraintError

_arrays: Recent[tuple[bytes, mx.array]] = Recent(16 << 20)  # the same masks come again and again


class Guide:
    """Masks for a constraint. Get one from a constraint's `compile`; any number of threads may share it."""

    def __init__(self, term: Term, vocabulary: Vocabulary) -> None:
        self._masker = masker_for(vocabulary)
        self.start = self._masker.start(term)

    def __deepcopy__(self, _: object) -> Self:
        return self  # a guide never changes, and its tables are large

    def mask(self, state: State) -> mx.array:
        """One boolean for each token: whether it leaves a way to finish. End ids need a complete text."""
        flags = self._masker.mask(state)
        if not (kept := _arrays.get(id(flags))):  # the entry holds the bytes, so their id stays theirs
            array = mx.array(memoryview(flags).cast("?"))  # type: ignore[arg-type]
            kept = _arrays.put(id(flags), (flags, array), 2 * len(flags) + 1000)
        return copy.copy(kept[1])  # shares the data, but a write to it cannot reach the next caller

    def advance(self, state: State, token: int) -> State:
        """The state after `token`, which the mask must allow. After an end id, only end ids are allowed."""
        following = self._masker.advance(state, token)
        if following is None:
            raise ConstraintError(f"token {token} is not allowed in this state")
        return following
