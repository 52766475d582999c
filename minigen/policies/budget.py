"""Every constrained answer is complete within `max_tokens`.

Each state has a known completion, and its cost is the fewest tokens that write it. A job never leaves a state whose
completion fits for one whose completion does not: such a token is turned down, and the model chooses again among those
that fit. The end token is free, so there is one more sample at the limit, which tells "stop" from "length".
"""

from dataclasses import dataclass
from typing import NamedTuple

from minigen.core.job import BaseJob, Policy, Snapshot
from minigen.masks.token_guide import TokenGuide
from minigen.policies.forcing import Forcing

SLACK = 8  # with fewer tokens than this to spare, a choice would often be turned down and cost a second pass


@dataclass(eq=False)
class Budget(Policy):
    """Its state says whether a token was turned down at that snapshot."""

    guide: TokenGuide
    forcing: Forcing

    def before_sample(self, job: BaseJob, snapshot: Snapshot) -> tuple[bytes, str] | None:
        if not self._is_tight(job, snapshot):
            return None
        return self.guide.mask_within(snapshot.state, job.max_tokens - snapshot.position - 1), "budget"

    def after_sample(self, job: BaseJob, snapshot: Snapshot) -> Snapshot | None:
        if fitting := self.guide.within(snapshot.state, job.max_tokens - snapshot.position):
            return None if fitting is snapshot.state else snapshot._replace(state=fitting)
        last = job.last._replace(reason="length")
        if self._is_tight(job, job.last) or last.position == job.max_tokens:  # choosing again could change nothing
            return self.forcing.finish(last, "budget")
        return last.with_policy_state(Budget, True)

    def _is_tight(self, job: BaseJob, snapshot: Snapshot) -> bool:
        """Whether to offer only the tokens that fit. That mask is costly, so it waits until the budget has bound."""
        if snapshot.reason != "length":
            return False
        room = job.max_tokens - snapshot.position
        return snapshot.policy_states[Budget] or not self.guide.fits(snapshot.state, room - SLACK)


class Overdrawn(NamedTuple):
    since: Snapshot | None = None  # the last one whose completion fitted, while the answer goes on beyond that
    has_failed: bool = False


@dataclass(eq=False)
class Overdraft(Policy):
    """The model may know a cheaper ending than the guide does: "positive" has fewer tokens than "n/a".

    So where the known completion is only a little too long, the model goes on as it likes. If it ends in time, the
    answer is its own. If not, the job goes back to where the completion last fitted, and the later policies take over.
    """

    initial_state = Overdrawn()

    guide: TokenGuide

    def next_state(self, job: BaseJob, before: Snapshot, snapshot: Snapshot) -> Overdrawn:
        return before.policy_states[Overdraft]

    def after_sample(self, job: BaseJob, snapshot: Snapshot) -> Snapshot | None:
        since, has_failed = job.last.policy_states[Overdraft]
        state, room = snapshot.state, job.max_tokens - snapshot.position
        fitting = state and self.guide.within(state, room)
        may_go_on = state and not fitting and room > 0 and self.guide.fits(state, room + SLACK)
        if since is None:
            begins = may_go_on and not has_failed
            return snapshot.with_policy_state(Overdraft, Overdrawn(job.last)) if begins else None
        if fitting:
            return snapshot._replace(state=fitting).with_policy_state(Overdraft, Overdrawn())
        return snapshot if may_go_on else since.with_policy_state(Overdraft, Overdrawn(has_failed=True))

    def before_output(self, job: BaseJob) -> int:
        """Nothing more is shown meanwhile, as the job may go back, and from there a loop may be cut further back."""
        return 0 if job.last.policy_states[Overdraft].since else job.last.size
