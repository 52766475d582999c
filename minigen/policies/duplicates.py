"""Under `uniqueItems`, a repeated item is dropped from the answer, and the list goes on.

Masking the quote that closes a repeat would make the model disguise it: "kiwi", "kiwi-apple". So it may write the
repeat, which then stays in its context but leaves the text. If repeats use up the budget, the list is closed.

    The model has written    The answer reads    The policy
    ["kiwi","fig","kiwi"     ["kiwi","fig"       drops the repeat
    ...,"fig","fig","f       ["kiwi","fig"]      cuts the repeats when the budget runs out, and closes the list
    the same, with minItems  ["kiwi","fig",      cuts them, and at the next repeat rules out its first free token

Each repeat costs a comparison with every item of its list.
"""

import contextlib
import json
from dataclasses import dataclass
from typing import NamedTuple

from minigen.automata.limits import with_check
from minigen.core.job import BaseJob, Policy, Snapshot
from minigen.masks.masks import without
from minigen.masks.token_guide import TokenGuide
from minigen.policies.drops import Drop, cut_at, last_drop, with_drop
from minigen.policies.forcing import Forcing, last_within
from minigen.policies.repeats import Item, compact
from minigen.policies.tracker import progress_of

MAX_BANS = 16  # first tokens that are ruled out for one item


class Dropping(NamedTuple):
    sampled_at: int = 0  # the position of the token that ended the repeat, whose logprob the joining tokens report
    banned: tuple[int, ...] = ()  # next tokens that led to a repeat
    strict: bool = False  # whether repeats are masked here


class Duplicate(NamedTuple):
    last: Item  # the list's last item, which is kept
    start: int
    missing: bytes  # what the model has yet to write of the repeat
    beyond: bytes  # or else what it has written after it


def sampled_at(snapshot: Snapshot) -> int:
    return snapshot.policy_states.get(Duplicates, Dropping()).sampled_at or snapshot.position


@dataclass(eq=False)
class Duplicates(Policy):
    initial_state = Dropping()

    guide: TokenGuide
    forcing: Forcing

    def before_sample(self, job: BaseJob, snapshot: Snapshot) -> tuple[bytes, str] | None:
        cursor, own = progress_of(snapshot).cursor, snapshot.policy_states[Duplicates]
        if own.strict or not cursor or cursor.in_key or not cursor.arrays():
            return None
        if snapshot.reason == "length":  # there is no room for a repeat, and the budget's mask must decide
            return None
        mask = without(self.guide.mask(snapshot.state, with_duplicates=True), own.banned)
        cause = "duplicates" if own.banned else ""
        return (mask, cause) if 1 in mask else None

    def after_sample(self, job: BaseJob, snapshot: Snapshot) -> Snapshot | None:
        if snapshot.state is None:  # this policy's mask let the token pass, and the guide refused it as a repeat
            return self._past_the_duplicate(job) or self._mask_the_duplicate(job)
        has_run_out = self.guide.within(snapshot.state, job.max_tokens - snapshot.position) is None
        if has_run_out and _is_repeating(job, snapshot):  # the budget would complete "f" to a junk item
            return self._cut(job, last_drop(job.last).offset)
        return None

    def _past_the_duplicate(self, job: BaseJob) -> Snapshot | None:
        """Where the answer goes on without the repeat. None if the budget or the constraint leaves no such place."""
        if not (duplicate := _find_duplicate(job)):
            return None
        was_cut_before = last_drop(job.last).refunded > 0  # anywhere in this answer
        if was_cut_before and not self.forcing.close_at(job, duplicate.last.end, b"]", ""):
            # The list is too short to end, and to drop repeats until the budget runs out would only get here again.
            return self._choose_again(job, duplicate)
        return self._drop(job, duplicate) or self._cut(job, duplicate.last.end)

    def _mask_the_duplicate(self, job: BaseJob) -> Snapshot:
        """The last resort: sample again under the guide's own mask. If even that was tried, write the completion."""
        own = job.last.policy_states[Duplicates]
        if own.strict:
            return self.forcing.finish(job.last, "duplicates")
        return job.last.with_policy_state(Duplicates, own._replace(strict=True))

    def before_output(self, job: BaseJob) -> int:
        """Any item may turn out to be a repeat, so a stream shows whole ones."""
        cursor = progress_of(job.last).cursor
        arrays = cursor.arrays() if cursor else []
        return arrays[0][1].end if arrays else job.last.size

    def _drop(self, job: BaseJob, duplicate: Duplicate) -> Snapshot | None:
        """Go back to the last item. The model reads the whole repeat, while the answer gains only what joins up."""
        base = last_within(job, duplicate.last.end)
        since = job.history[base.position + 1 :]  # the last of these has the token that the guide refused
        read = [snapshot.token for snapshot in since] + list(self.guide.fewest_tokens(duplicate.missing))
        joining = self.guide.fewest_tokens(bytes(job.text[base.size : duplicate.last.end]) + duplicate.beyond)
        state = job.state_after(base.state, joining)
        room = job.max_tokens - base.position - max(len(read), len(joining))
        if state is None or not self.guide.fits(state, room):
            return None
        dropped, earlier = bytes(job.text[duplicate.last.end :]).removesuffix(duplicate.beyond), last_drop(job.last)
        snapshot = with_check(None, _rewritten, job, base, read, joining)  # if stopped halfway, it could not start over
        snapshot = snapshot.with_policy_state(Duplicates, Dropping(since[-1].position))
        return with_drop(
            snapshot, Drop(duplicate.last.end, dropped + duplicate.missing, earlier.refunded, earlier, "duplicates")
        )

    def _cut(self, job: BaseJob, offset: int) -> Snapshot | None:
        """Go back to before the repeats, which refunds them. The list ends there, if it is long enough."""
        closed = self.forcing.close_at(job, offset, b"]", "duplicates")
        return cut_at(job, offset, closed or self.forcing.close_at(job, offset, b",", "duplicates"))

    def _choose_again(self, job: BaseJob, duplicate: Duplicate) -> Snapshot | None:
        """The list may not end yet. Go back to the item's first free token, and rule out the one that was chosen."""
        for snapshot in job.history[last_within(job, duplicate.start).position : job.last.position]:
            cursor, own = progress_of(snapshot).cursor, snapshot.policy_states[Duplicates]
            if cursor and cursor.last_free >= duplicate.start and len(own.banned) < MAX_BANS:
                chosen = job.history[snapshot.position + 1].token
                return snapshot.with_policy_state(Duplicates, own._replace(banned=(*own.banned, chosen)))
        return None


def _rewritten(job: BaseJob, base: Snapshot, read: list[int], joining: tuple[int, ...]) -> Snapshot:
    job.last = snapshot = base
    for token in read[:-1]:
        snapshot = job.extend(snapshot, token, written=())
    return job.extend(snapshot, read[-1], written=joining)


def _is_repeating(job: BaseJob, snapshot: Snapshot) -> bool:
    """Whether a repeat was dropped after the last item of a list, and what has come since may be another."""
    cursor, offset = progress_of(snapshot).cursor, last_drop(snapshot).offset
    lists = [(start, last) for start, last in (cursor.arrays() if cursor else ()) if last.end == offset]
    return any(item.text.startswith(compact(job.text[start:])) for start, last in lists for item in last.and_earlier())


def _find_duplicate(job: BaseJob) -> Duplicate | None:
    """The guide has refused the newest token. Find the array in which it was copying an item."""
    cursor = progress_of(job.last).cursor
    for start, last in cursor.arrays() if cursor else ():
        written = job.text[start:].decode(errors="replace").lstrip()
        with contextlib.suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(written)
            if any(json.loads(item.text) == value for item in last.and_earlier()):
                return Duplicate(last, start, b"", written[end:].encode())
        begun = bytes(job.text[start:].lstrip())
        for item in last.and_earlier() if begun else ():
            # The model is shown the rest in its own spacing, if it has kept to that so far.
            for whole, part in [(bytes(job.text[item.start : item.end].lstrip()), begun), (item.text, compact(begun))]:
                if whole.startswith(part):
                    return Duplicate(last, start, whole[len(part) :], b"")
    return None
