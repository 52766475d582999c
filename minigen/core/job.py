"""One request in flight. Everything about it that changes is in this one object, so a batch is only a list of jobs.

An answer is a history of snapshots. Each is an immutable value that holds the constraint's state after one token, so
going back to an earlier one undoes everything since. Whatever else shapes an answer is a policy.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from minigen.core.cache import Cache, KVCache, Row
from minigen.core.errors import ModelError
from minigen.core.sampler import NO_TOKEN, SamplerInput, SamplingParams
from minigen.core.vocabulary import Vocabulary

T = TypeVar("T")


class BaseGuide:
    """All that a job knows of its constraint. This base class allows every token.

    A guide has no position: it hands out states, and the job keeps them. So any number of jobs can share one.
    """

    start: Any = ()

    def mask(self, state: Any) -> bytes | None:
        """One byte for each token: 1 if it is allowed. An end id needs a complete text."""
        return None

    def advance(self, state: Any, token: int) -> Any:
        """The state after a token, or None if no match goes on with it."""
        return state

    def is_finished(self, state: Any) -> bool:
        """Whether the text is complete, and nothing can follow it."""
        return False


class Snapshot(NamedTuple):
    """An answer just after one token. The first snapshot of a history has no token."""

    position: int  # tokens so far
    token: int  # the one that the model reads here
    written: tuple[int, ...]  # those that the answer gains here: the same one, unless a policy has edited the text
    size: int  # bytes of text so far
    state: Any  # the guide's
    policy_states: dict[type, Any]  # by the policy's class
    done: bool
    reason: str = "stop"  # why the answer will be said to have ended

    def with_policy_state(self, policy: type, state: Any) -> "Snapshot":
        return self._replace(policy_states=self.policy_states | {policy: state})


class Policy:
    """A rule that shapes answers. It keeps what it knows on each snapshot, so that a rewind restores it."""

    initial_state: Any = None

    def next_state(self, job: "BaseJob", before: Snapshot, snapshot: Snapshot) -> Any:
        """Its state for a new snapshot. Earlier policies have set theirs."""
        return self.initial_state

    def before_sample(self, job: "BaseJob", snapshot: Snapshot) -> tuple[bytes, str] | None:
        """A mask for the next token and its cause, or None to leave that to later policies and then the guide."""
        return None

    def after_sample(self, job: "BaseJob", snapshot: Snapshot) -> Snapshot | None:
        """The job is about to move to `snapshot`. Return where it should go, or None to leave that to later ones."""
        return None

    def before_output(self, job: "BaseJob") -> int:
        """How many bytes of the text this policy will never take back."""
        return job.last.size


class TokenLimit(Policy):
    def after_sample(self, job: "BaseJob", snapshot: Snapshot) -> Snapshot | None:
        is_cut = snapshot.position >= job.max_tokens and not snapshot.done
        return snapshot._replace(done=True, reason="length") if is_cut else None


class BaseJob:
    def __init__(
        self,
        prompt: list[int],
        max_tokens: int,
        vocabulary: Vocabulary,
        guide: BaseGuide,
        params: SamplingParams,
        policies: Sequence[Policy],
    ) -> None:
        self.prompt, self.max_tokens, self.vocabulary = prompt, max_tokens, vocabulary
        self.guide, self.params, self.policies = guide, params, policies
        self.end_ids = vocabulary.eos_ids
        self.cache: Cache = KVCache(expected=len(prompt), limit=len(prompt) + max_tokens)
        self.error: Exception | None = None
        states = {type(policy): policy.initial_state for policy in policies}
        self.last = Snapshot(0, NO_TOKEN, (), 0, guide.start, states, guide.is_finished(guide.start))
        # Both of these may run on past `last`, with tokens that were drafted or turned down.
        self.history = [self.last]
        self.text = bytearray()

    @property
    def length(self) -> int:
        return len(self.prompt) + self.last.position

    @property
    def is_over(self) -> bool:
        return self.last.done or self.error is not None

    def attempt(self, work: Callable[..., T], *arguments: Any) -> T | None:
        """Do some of this job's work in a step. An exception gives None, and ends this job and no other."""
        try:
            return work(*arguments)
        except Exception as error:
            self.error = error
            return None

    def row(self, room: int) -> Row:
        """The tokens that the cache lacks, as far as there is room. The last is always fed, for its logits."""
        start = min(len(self.cache.tokens), self.length - 1)
        end = min(self.length, start + room)
        del self.cache.tokens[start:]
        tokens = [self.token_at(index) for index in range(start, end)]
        return Row(self.cache, start, tokens, sampled=int(end == self.length))

    def token_at(self, index: int) -> int:
        """The model reads the prompt and then the answer, whose first token is that of the second snapshot."""
        return self.prompt[index] if index < len(self.prompt) else self.history[index - len(self.prompt) + 1].token

    def sampler_inputs(self, count: int) -> list[SamplerInput]:
        """For the next token, and for the one after each draft token."""
        drafted = self.history[self.last.position + 1 : self.last.position + count]
        return [self.sampler_input(snapshot) for snapshot in [self.last, *drafted]]

    def sampler_input(self, snapshot: Snapshot) -> SamplerInput:
        for policy in self.policies:
            if decided := policy.before_sample(self, snapshot):
                return SamplerInput(self.params, snapshot.position, *decided)
        return SamplerInput(self.params, snapshot.position, self.guide.mask(snapshot.state))

    def accept(self, token: int) -> bool:
        """Take the model's choice. Returns whether the answer simply grew by that token, and goes on."""
        if token == NO_TOKEN:
            raise ModelError("the model's logits are not finite; try dtype='float32'")
        if token in self.end_ids:
            self.last = self.last._replace(done=True)
            return False
        snapshot = self.extend(self.last, token)
        redirects = (policy.after_sample(self, snapshot) for policy in self.policies)
        self.last = next(filter(None, redirects), snapshot)
        return self.last is snapshot and not snapshot.done

    def extend(self, before: Snapshot, token: int, written: tuple[int, ...] | None = None) -> Snapshot:
        """The snapshot that a token leads to, put in the history. The job moves there only once `last` is set."""
        written = (token,) if written is None else written
        state = self.state_after(before.state, written)
        self.text[before.size :] = b"".join([self.vocabulary.tokens[each] for each in written])
        done = state is not None and self.guide.is_finished(state)
        snapshot = Snapshot(before.position + 1, token, written, len(self.text), state, {}, done, before.reason)
        if state is not None:
            for policy in self.policies:
                snapshot.policy_states[type(policy)] = policy.next_state(self, before, snapshot)
        index = len(self.prompt) + before.position  # of this token, among all that the model reads
        if self.cache.tokens[index : index + 1] != [token]:  # the cache holds another, so all from there on is stale
            del self.cache.tokens[index:]
        self.history[before.position :] = [before, snapshot]  # a policy may have changed `before` meanwhile
        return snapshot

    def state_after(self, state: Any, tokens: Sequence[int]) -> Any:
        for token in tokens:
            if (state := self.guide.advance(state, token)) is None:
                break
        return state
