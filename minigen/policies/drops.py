"""The record of the repeats that were dropped from an answer, and of the tokens that were refunded for them."""

from typing import NamedTuple

from minigen.core.job import BaseJob, Policy, Snapshot
from minigen.policies.forcing import forced_at

MAX_REFUNDED_BUDGETS = 4  # a model may loop again after each cut, and the request must still end


class Drop(NamedTuple):
    offset: int = -1  # where it stood in the text
    text: bytes = b""
    refunded: int = 0  # tokens, for this drop and all earlier ones
    earlier: "Drop | None" = None
    cause: str = ""


class Drops(Policy):
    """Its state is the last drop."""

    initial_state = Drop()

    def next_state(self, job: BaseJob, before: Snapshot, snapshot: Snapshot) -> Drop:
        return last_drop(before)


def last_drop(snapshot: Snapshot) -> Drop:
    return snapshot.policy_states[Drops]


def with_drop(snapshot: Snapshot, drop: Drop) -> Snapshot:
    """That the budget has shaped an answer matters more than that it lost repeats."""
    reason = "length" if snapshot.reason == "length" else "repetition"
    return snapshot._replace(reason=reason).with_policy_state(Drops, drop)


def cut_at(job: BaseJob, offset: int, resumed: Snapshot | None) -> Snapshot | None:
    """Record that the text from `offset` on is dropped by going back to `resumed`. None if too much has been."""
    last = last_drop(job.last)
    if resumed is None or last.refunded > MAX_REFUNDED_BUDGETS * job.max_tokens:
        return None
    refunded = last.refunded + job.last.position + 1 - resumed.position
    return with_drop(resumed, Drop(offset, bytes(job.text[offset:]), refunded, last, forced_at(resumed).cause))
