"""Stop strings end free text. They never cut a thought, a call or a constrained answer."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from minigen.core.job import BaseJob, Policy, Snapshot
from minigen.core.terms import EMPTY, Term, derive
from minigen.core.vocabulary import Vocabulary
from minigen.masks.masks import set_flags
from minigen.policies.forcing import END_ANSWER, Forcing
from minigen.policies.tracker import before_any_part, progress_of

MAX_OPENING_BYTES = 12  # of a gap and a thought's first marker


class Watch(NamedTuple):
    thought: Term  # what may still come of a thought at the start of the text; EMPTY once the text is past that
    start: int = 0  # from where on stop strings count


class Stops(Policy):
    def __init__(
        self, forcing: Forcing, texts: Sequence[str], tokens: Collection[int], thought: Term, literal: Vocabulary
    ) -> None:
        """`tokens` are stop strings that have no text, as each is a special token. The job treats them as end ids.

        A plain request has no stages, and its thought stays in its text. `thought` matches that, in the bytes of
        `literal`, which has the markers spelled out.
        """
        self.forcing, self.texts, self.tokens = forcing, [text.encode() for text in texts], tokens
        self.initial_state, self.literal = Watch(thought), literal

    def next_state(self, job: BaseJob, before: Snapshot, snapshot: Snapshot) -> Watch:
        thought, start = before.policy_states[Stops]
        text = b"".join(self.literal.tokens[token] for token in snapshot.written)
        for index, byte in enumerate(text):
            if thought.nullable:  # it has been closed
                start = snapshot.size - len(text[index:])
            thought = derive(thought, byte)
        return Watch(thought, start)

    def before_sample(self, job: BaseJob, snapshot: Snapshot) -> tuple[bytes, str] | None:
        """They are allowed wherever an end token is. Once the budget has bound, its own mask must decide."""
        if not self.tokens or snapshot.reason == "length" or not (mask := job.guide.mask(snapshot.state)):
            return None
        may_end = bool(mask[min(job.vocabulary.eos_ids)])
        return bytes(set_flags(bytearray(mask), self.tokens, may_end)), ""

    def after_sample(self, job: BaseJob, snapshot: Snapshot) -> Snapshot | None:
        """The answer is closed just before the string, so that its tokens and their logprobs hold only the text."""
        if (start := _watched_from(snapshot)) is None:
            return None
        new = start if _watched_from(job.last) is None else job.last.size
        places = [(job.text.find(stop, max(new - len(stop) + 1, start)), stop) for stop in self.texts]
        if not (found := [(at, stop) for at, stop in places if at >= 0]):
            return None
        at, stop = min(found)
        cause = f"stop: {stop.decode()}"
        if closed := self.forcing.close_at(job, at, None, cause):
            return closed
        # There is no room to write the token's first part again, so the token stays and only its text is cut.
        cut = self.forcing.force(snapshot._replace(size=at), (END_ANSWER,), cause)
        return cut if snapshot.position <= job.max_tokens else None

    def before_output(self, job: BaseJob) -> int:
        if (start := _watched_from(job.last)) is not None:
            return min(before_any_part(job.text, stop, start, job.last.size) for stop in self.texts)
        # Whitespace and the start of a marker may yet turn out to be no thought, and to hold a stop string.
        may_be_prose = job.last.size < MAX_OPENING_BYTES and progress_of(job.last).stage == "text"
        return 0 if may_be_prose else job.last.size


def _watched_from(snapshot: Snapshot) -> int | None:
    """Where the prose began, if the answer is in prose."""
    progress, watch = progress_of(snapshot), snapshot.policy_states[Stops]
    return max(progress.start, watch.start) if progress.stage == "text" and watch.thought is EMPTY else None
