"""Tokens that must come next. Other policies use this to end a list, a thought or a whole answer where they choose.

The model still reads each forced token, so it goes on from the text that the caller will see.
"""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from minigen.core.job import BaseJob, Policy, Snapshot
from minigen.masks.token_guide import State, TokenGuide

END_ANSWER = -1  # as the last forced token, this ends the answer


class Forced(NamedTuple):
    tokens: tuple[int, ...] = ()
    cause: str = ""


def forced_at(snapshot: Snapshot) -> Forced:
    return snapshot.policy_states[Forcing]


def only(token: int, job: BaseJob) -> bytes:
    return bytes(token) + b"\1" + bytes(len(job.vocabulary) - token - 1)


def last_within(job: BaseJob, offset: int) -> Snapshot:
    """The last snapshot of the history whose text ends at or before an offset."""
    return job.history[bisect.bisect_right(job.history, offset, key=lambda snapshot: snapshot.size) - 1]


class Forcing(Policy):
    initial_state = Forced()

    def __init__(self, guide: TokenGuide | None, encode: Callable[[bytes], tuple[int, ...]]) -> None:
        """Free text has no guide, and may end anywhere. `encode` gives no tokens for a text that it cannot write."""
        self.guide, self.encode = guide, encode

    def next_state(self, job: BaseJob, before: Snapshot, snapshot: Snapshot) -> Forced:
        forced = forced_at(before)
        return Forced(forced.tokens[1:], forced.cause) if forced.tokens else forced

    def before_sample(self, job: BaseJob, snapshot: Snapshot) -> tuple[bytes, str] | None:
        tokens, cause = forced_at(snapshot)
        return (only(tokens[0], job), cause) if tokens else None

    def after_sample(self, job: BaseJob, snapshot: Snapshot) -> Snapshot | None:
        """Forced tokens were checked when they were chosen, so no later policy is asked."""
        if not forced_at(job.last).tokens:
            return None
        return snapshot._replace(done=True) if forced_at(snapshot).tokens == (END_ANSWER,) else snapshot

    def completion(self, state: State) -> bytes:
        return self.guide.completion(state) if self.guide else b""

    def fits(self, state: State, room: int) -> bool:
        return self.guide.fits(state, room) if self.guide else room >= 0

    def force(self, snapshot: Snapshot, tokens: tuple[int, ...], cause: str) -> Snapshot:
        return snapshot._replace(done=tokens == (END_ANSWER,)).with_policy_state(Forcing, Forced(tokens, cause))

    def finish(self, snapshot: Snapshot, cause: str) -> Snapshot:
        """Write the known completion."""
        return self.force(snapshot, (*self.encode(self.completion(snapshot.state)), END_ANSWER), cause)

    def close_at(self, job: BaseJob, offset: int, closer: bytes | None, cause: str) -> Snapshot | None:
        """Keep the text before `offset`, and write `closer` there or, with None, end there.

        Returns None if the constraint or the budget does not allow that.
        """
        size = last_within(job, offset).size
        # Some tokens have no text, so several snapshots may have that size.
        base = job.history[bisect.bisect_left(job.history, size, key=lambda snapshot: snapshot.size)]
        text = bytes(job.text[size:offset]) + (closer or b"")
        tokens = self.encode(text)
        state = job.state_after(base.state, tokens)
        if state is None or (text and not tokens):
            return None
        if not self.fits(state, job.max_tokens - base.position - len(tokens)):
            return None
        if closer is None:
            return None if self.completion(state) else self.force(base, (*tokens, END_ANSWER), cause)
        return self.force(base, tokens, cause)
