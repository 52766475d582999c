"""Ending loops. If the budget runs out inside a run of free text, one copy stays, and the answer goes on from there.

Nothing is cut any sooner, since only the budget tells a loop from data that repeats. Waiting costs few passes, as
repeats are drafted. A stream is held back wherever a cut could fall, so it never takes text back.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from minigen.core.job import BaseJob, Policy, Snapshot
from minigen.policies.drops import cut_at, last_drop
from minigen.policies.forcing import Forcing
from minigen.policies.repeats import Item, Run, compact, phrase_run
from minigen.policies.tracker import StageTracker, progress_of

MIN_RUN_BYTES = 32  # after the second copy. So no pair is a run, nor is the "000" of a number in a string.
MAX_CLOSER_BYTES = 16  # of a completion that may follow a cut, such as a last full stop
CONTINUATION_BYTES = range(0x80, 0xC0)  # of a character, in UTF-8

# In a numbered list of free text: an entry's number, and at the end of a text what may be leading up to one.
_NUMBER = re.compile(rb'(?:^|(?<=[\s"])|(?<=\\n))\d{1,9}[.)] ')
_BEFORE_NUMBER = re.compile(rb"(?:(?:[\s,;]|\\n)+(?:\d+[.)]?)?)?\\?\Z")
NUMBER_BYTES = 48  # how far back to look for either


class Passage(NamedTuple):
    """A string, or a stage of free text."""

    start: int
    phrase: Run
    entry_start: int | None = None  # in a numbered list, where the words of the newest entry begin
    last_entry: Item | None = None  # the one before that


@dataclass(eq=False)
class Loops(Policy):
    forcing: Forcing
    tracker: StageTracker
    in_free_text: bool
    thought_tokens: int

    def next_state(self, job: BaseJob, before: Snapshot, snapshot: Snapshot) -> Passage | None:
        progress = progress_of(snapshot)
        if progress.cursor:
            start = progress.cursor.string_start if progress.cursor.is_in_free_string else None
        else:
            start = progress.start if self.in_free_text and progress.stage in ("thought", "text", "answer") else None
        if start is None:
            return None
        passage = before.policy_states[Loops]
        if passage is None or passage.start != start:
            passage = Passage(start, Run(max(start, before.size)))
        for number in _NUMBER.finditer(job.text, max(start, before.size - NUMBER_BYTES)):
            if number.end() > before.size:
                last = _entry(passage, job.text, number.start())
                passage = passage._replace(entry_start=number.end(), last_entry=last)
        return passage._replace(phrase=phrase_run(job.text, start, passage.phrase, before.size))

    def after_sample(self, job: BaseJob, snapshot: Snapshot) -> Snapshot | None:
        is_unguided = self.forcing.guide is None
        if is_unguided and snapshot.position == job.max_tokens:  # one more sample shows whether the model ends here
            return snapshot._replace(reason="length")
        if not self._has_run_out(job, snapshot):
            return None
        resumed, end = None, snapshot.size
        if passage := snapshot.policy_states[Loops]:
            for offset in _places_in_passage(passage, job.text):
                if resumed := self._close_passage(job, snapshot, offset):
                    end = offset
                    break
        for start, last in reversed(_arrays(snapshot)):
            # If the inner loop has come in the last item too, then the outer list is a loop of loops.
            is_again = resumed is not None and last_drop(job.last).offset >= last.start
            for offset in _places_in_list(
                last, last.open_runs(job.text, start, end), snapshot.size if is_again else end
            ):
                if closed := self.forcing.close_at(job, offset, b"]", "closing a loop"):
                    resumed, end = closed, offset
                    break
        return cut_at(job, end, resumed) or (job.last._replace(done=True) if is_unguided else None)

    def before_output(self, job: BaseJob) -> int:
        end = job.last.size
        if passage := job.last.policy_states[Loops]:
            entry_end = _entry_end(passage, job.text, end)
            end = min(passage.phrase.start, entry_end, *(run.start for run in _entry_runs(passage, job.text, end)))
        for start, last in reversed(_arrays(job.last)):  # an inner cut may yet turn an outer item into a repeat
            end = min([end, *(run.start for run in last.open_runs(job.text, start, end))])
        return end

    def _has_run_out(self, job: BaseJob, snapshot: Snapshot) -> bool:
        if progress_of(snapshot).stage == "thought":
            return snapshot.position >= self.thought_tokens
        room, guide = job.max_tokens - snapshot.position, self.forcing.guide
        return guide.within(snapshot.state, room) is None if guide else room < 0

    def _close_passage(self, job: BaseJob, snapshot: Snapshot, offset: int) -> Snapshot | None:
        progress = progress_of(snapshot)
        closers: list[bytes | None] = [None]  # which ends the whole answer
        if job.text[offset] in CONTINUATION_BYTES:
            closers = []
        elif progress.cursor:
            backslashes = offset - len(job.text[:offset].rstrip(b"\\"))
            closers = [] if backslashes % 2 else [b'"']  # after an odd number, the quote would be escaped
        elif progress.stage == "thought" and self.tracker.stages:
            closers = [self.tracker.stages.closer]
        elif 0 < len(completion := self.forcing.completion(snapshot.state)) < MAX_CLOSER_BYTES:
            closers.append(completion)
        return next(
            filter(None, (self.forcing.close_at(job, offset, each, "closing a loop") for each in closers)), None
        )


def _arrays(snapshot: Snapshot) -> list[tuple[int, Item]]:
    cursor = progress_of(snapshot).cursor
    return cursor.arrays() if cursor else []


def _places_in_list(last: Item, runs: list[Run], end: int) -> Iterator[int]:
    """Where to cut the longest run: after its first copy, or else later, as a least length may demand some repeats."""
    for run in runs:
        ends = [item.end for item in itertools.islice(last.and_earlier(), run.items + 1)][::-1]
        if run.items >= run.period and end - ends[run.period] >= MIN_RUN_BYTES:
            return iter(ends)
    return iter(())


def _places_in_passage(passage: Passage, text: bytearray) -> Iterator[int]:
    if passage.last_entry:
        yield from _places_in_list(passage.last_entry, _entry_runs(passage, text, len(text)), len(text))
    if len(text) - (passage.phrase.start + passage.phrase.period) >= MIN_RUN_BYTES:
        yield from range(passage.phrase.start, len(text))


def _entry(passage: Passage, text: bytearray, size: int) -> Item | None:
    """The newest entry, now that the next number begins at `size`."""
    if (start := passage.entry_start) is None:
        return None
    end = _entry_end(passage, text, size)
    return Item(passage.last_entry, compact(text[start:end]), start, end, has_free_text=True)


def _entry_end(passage: Passage, text: bytearray, size: int) -> int:
    if passage.entry_start is None:
        return size
    return next(_BEFORE_NUMBER.finditer(text, max(passage.entry_start, size - NUMBER_BYTES), size)).start()


def _entry_runs(passage: Passage, text: bytearray, size: int) -> list[Run]:
    last, start = passage.last_entry, passage.entry_start
    return last.open_runs(text, start, _entry_end(passage, text, size)) if last and start else []
