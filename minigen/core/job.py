"""One request in flight. Everything about it that changes is in this one object, so a batch is only a list of jobs.

An answer is a trail of points. Each is an immutable value that holds the constraint's state after one token, so going
back to an earlier point undoes everything since. Whatever else shapes an answer is a policy.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from minigen.core.cache import KVCache, Row
from minigen.core.errors import ModelError
from minigen.core.sampler import NO_TOKEN, Draw, Sampling
from minigen.core.vocabulary import Vocabulary


class Guide(Protocol):
    """All that a job knows of its constraint. A guide has no position: it hands out states, and the job keeps them."""

    start: Any

    def mask(self, state: Any) -> bytes | None: ...
    def advance(self, state: Any, token: int) -> Any: ...  # None if the token is forbidden
    def is_finished(self, state: Any) -> bool: ...


class Point(NamedTuple):
    """An answer just after one token. The first point of a trail has no token."""

    position: int  # tokens so far
    token: int
    size: int  # bytes of text so far
    state: Any  # the guide's
    notes: dict[type, Any]  # each policy's, by its class
    done: bool
    reason: str = "stop"  # why the answer will be said to have ended

    def noting(self, policy: type, note: Any) -> "Point":
        return self._replace(notes=self.notes | {policy: note})


class Policy:
    """A rule that shapes answers. It keeps what it knows in a note on each point, so that a rewind restores it."""

    first_note: Any = None

    def note(self, job: "Job", before: Point, point: Point) -> Any:
        """Its note for a new point. Earlier policies have written theirs."""

    def shape(self, job: "Job", point: Point, draw: Draw) -> Draw:
        """How the token after a point is chosen. If no policy sets a mask, the guide's own is used."""
        return draw

    def review(self, job: "Job", point: Point) -> Point | None:
        """The job is about to move to `point`. Return where it should go, or None to leave that to later policies."""
        return None

    def settled(self, job: "Job") -> int:
        """How many bytes of the text this policy will never take back."""
        return job.last.size


class TokenLimit(Policy):
    def review(self, job: "Job", point: Point) -> Point | None:
        is_cut = point.position >= job.max_tokens and not point.done
        return point._replace(done=True, reason="length") if is_cut else None


class Job:
    def __init__(
        self,
        prompt: list[int],
        max_tokens: int,
        vocabulary: Vocabulary,
        guide: Guide,
        sampling: Sampling,
        policies: Sequence[Policy],
    ) -> None:
        self.prompt, self.max_tokens, self.vocabulary = prompt, max_tokens, vocabulary
        self.guide, self.sampling, self.policies = guide, sampling, policies
        self.end_ids = vocabulary.eos_ids
        self.cache = KVCache(expected=len(prompt), limit=len(prompt) + max_tokens)
        self.error: Exception | None = None
        notes = {type(policy): policy.first_note for policy in policies}
        self.last = Point(0, NO_TOKEN, 0, guide.start, notes, guide.is_finished(guide.start))
        # Both of these may run on past `last`, with tokens that were guessed or turned down.
        self.trail = [self.last]
        self.text = bytearray()

    @property
    def length(self) -> int:
        return len(self.prompt) + self.last.position

    def row(self, room: int) -> Row:
        """The tokens that the cache lacks, as far as there is room. The last is always fed, for its logits."""
        start = min(len(self.cache.tokens), self.length - 1)
        end = min(self.length, start + room)
        del self.cache.tokens[start:]
        tokens = [self.token_at(index) for index in range(start, end)]
        return Row(self.cache, start, tokens, sampled=int(end == self.length))

    def token_at(self, index: int) -> int:
        """The model reads the prompt and then the answer, whose first token is that of the trail's second point."""
        return self.prompt[index] if index < len(self.prompt) else self.trail[index - len(self.prompt) + 1].token

    def draws(self, count: int) -> list[Draw]:
        """For the next token, and for the one after each token that was guessed."""
        guessed = self.trail[self.last.position + 1 : self.last.position + count]
        return [self.draw(point) for point in [self.last, *guessed]]

    def draw(self, point: Point) -> Draw:
        draw = Draw(self.sampling, point.position)
        for policy in self.policies:
            draw = policy.shape(self, point, draw)
        return draw if draw.mask else draw._replace(mask=self.guide.mask(point.state))

    def accept(self, token: int) -> bool:
        """Take the model's choice. Returns whether the answer simply grew by that token, and goes on."""
        if token == NO_TOKEN:
            raise ModelError("the model's logits are not finite; try dtype='float32'")
        if token in self.end_ids:
            self.last = self.last._replace(done=True)
            return False
        point = self.extend(self.last, token)
        self.last = self.reviewed(point)
        return self.last is point and not point.done

    def reviewed(self, point: Point) -> Point:
        for policy in self.policies:
            if (decided := policy.review(self, point)) is not None:
                return decided
        return point

    def extend(self, before: Point, token: int) -> Point:
        """The point that a token leads to, put on the trail. The job does not move there until `last` is set."""
        state = self.guide.advance(before.state, token)
        self.text[before.size :] = self.vocabulary.tokens[token]
        done = state is not None and self.guide.is_finished(state)
        point = Point(before.position + 1, token, len(self.text), state, {}, done, before.reason)
        if state is not None:
            for policy in self.policies:
                point.notes[type(policy)] = policy.note(self, before, point)
        self.trail[before.position] = before  # a policy may have changed it since it was put there
        self.put(point)
        return point

    def put(self, point: Point) -> None:
        """End the trail with this point. If the cache holds another token there, that and all after it are stale."""
        index = len(self.prompt) + point.position - 1  # of its token, among all that the model reads
        if self.cache.tokens[index : index + 1] != [point.token]:
            del self.cache.tokens[index:]
        self.trail[point.position :] = [point]

    def contained(self) -> "Containment":
        """An exception in a `with` block of this ends this job and no other."""
        return Containment(self)

    def fail(self, error: Exception) -> None:
        self.error = error


class Containment:
    """Written out, as `contextlib`'s form takes several times as long, and a step enters this often for each job."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if isinstance(error, Exception):
            self.job.fail(error)
        return isinstance(error, Exception)
