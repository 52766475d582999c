"""Under `uniqueItems`, a repeated item is dropped from the answer, and the list goes on.

Masking the quote that closes a repeat would make the model disguise it: "kiwi", "kiwi-apple". So it may write the
repeat, which then stays in its context but leaves the text. If it only goes on repeating, the list is closed.
"""

import contextlib
import json
from typing import NamedTuple

from minigen.core.job import Job, Point, Policy
from minigen.core.sampler import Draw
from minigen.policies.cursor import compact
from minigen.policies.forcing import Forcing, last_within, masked, without
from minigen.policies.loops import REPEATS, repeated
from minigen.policies.reading import place_of
from minigen.policies.repeats import Item


class Note(NamedTuple):
    stands_for: tuple[int, ...] | None = None  # in a dropped repeat: the tokens that the answer has in this one's place
    repeats: int = 0  # dropped in a row
    drawn_at: int = 0  # the position of the token that ended the repeat, whose logprob those tokens report
    banned: tuple[int, ...] = ()  # next tokens that led to a repeat
    strict: bool = False  # whether repeats are masked here


class Repeat(NamedTuple):
    last: Item  # the list's last item, which is kept
    start: int
    missing: bytes  # what the model has yet to write of the repeat
    beyond: bytes  # or else what it has written after it


def tokens_of(point: Point) -> tuple[int, ...]:
    """The tokens that a point adds to the answer."""
    stands_for = point.notes.get(Duplicates, Note()).stands_for
    return (point.token,) if stands_for is None else stands_for


def drawn_at(point: Point) -> int:
    return point.notes.get(Duplicates, Note()).drawn_at or point.position


class Duplicates(Policy):
    first_note = Note()

    def __init__(self, forcing: Forcing) -> None:
        self.forcing, self.guide = forcing, forcing.guide

    def note(self, job: Job, before: Point, point: Point) -> Note:
        return self.first_note

    def shape(self, job: Job, point: Point, draw: Draw) -> Draw:
        cursor, note = place_of(point).cursor, point.notes[Duplicates]
        if draw.mask or note.strict or not cursor or cursor.in_key or not cursor.arrays():
            return draw
        if point.reason == "length":  # there is no room for a repeat, and the budget's mask must decide
            return draw
        mask = without(self.guide.mask_with_repeats(point.state), note.banned)
        return masked(draw, mask, "duplicates" if note.banned else "") if 1 in mask else draw

    def review(self, job: Job, point: Point) -> Point | None:
        if point.state is not None:
            return None
        if repeat := _find_repeat(job):
            resumed = (
                self._drop(job, repeat)
                or self.forcing.close_at(job, repeat.last.end, b"]", "duplicates")
                or self._choose_again(job, repeat)
            )
            if resumed:
                return repeated(resumed)
        note = job.last.notes[Duplicates]
        if note.strict:
            return self.forcing.finish(job.last, "duplicates")
        return job.last.noting(Duplicates, note._replace(strict=True))

    def settled(self, job: Job) -> int:
        """Any item may turn out to be a repeat, so a stream shows whole ones."""
        cursor = place_of(job.last).cursor
        arrays = cursor.arrays() if cursor else []
        return arrays[0][1].end if arrays else job.last.size

    def _drop(self, job: Job, repeat: Repeat) -> Point | None:
        """Rewrite the trail from the last item on: the same tokens, with the text and state of a list without this."""
        base = last_within(job, repeat.last.end)
        count = 1 + max(point.notes[Duplicates].repeats for point in job.trail[base.position : -1])
        context = [point.token for point in job.trail[base.position + 1 :]] + list(self.guide.spell(repeat.missing))
        kept = self.guide.spell(bytes(job.text[base.size : repeat.last.end]) + repeat.beyond)
        state = self.forcing.state_after(base.state, kept)
        room = job.max_tokens - base.position - max(len(context), len(kept))
        if count > REPEATS or state is None or not self.guide.fits(state, room):
            return None
        refused_at = job.last.position + 1
        job.last = resumed = base
        for token in kept:
            resumed = job.extend(resumed, token)
        for position, token in enumerate(context, base.position + 1):
            is_last = position == base.position + len(context)
            point, note = (resumed, Note(kept, count, refused_at)) if is_last else (base, Note((), count))
            job.put(point._replace(position=position, token=token).noting(Duplicates, note))
        return job.trail[-1]

    def _choose_again(self, job: Job, repeat: Repeat) -> Point | None:
        """The list may not end yet. Go back to the item's first word, and rule out the one that was chosen."""
        for point in job.trail[last_within(job, repeat.start).position : job.last.position]:
            cursor, note = place_of(point).cursor, point.notes[Duplicates]
            if cursor and cursor.last_prose >= repeat.start and len(note.banned) < REPEATS:
                return point.noting(
                    Duplicates, note._replace(banned=(*note.banned, job.trail[point.position + 1].token))
                )
        return None


def _find_repeat(job: Job) -> Repeat | None:
    """The guide has refused the newest token. Find the array in which it was copying an item."""
    cursor = place_of(job.last).cursor
    for start, last in cursor.arrays() if cursor else ():
        written = job.text[start:].decode(errors="replace").lstrip()
        with contextlib.suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(written)
            if any(json.loads(item.text) == value for item in last.and_earlier()):
                return Repeat(last, start, b"", written[end:].encode())
        begun = bytes(job.text[start:].lstrip())
        for item in last.and_earlier() if begun else ():
            # The model is shown the rest in its own spacing, if it has kept to that so far.
            for whole, part in [(bytes(job.text[item.start : item.end].lstrip()), begun), (item.text, compact(begun))]:
                if whole.startswith(part):
                    return Repeat(last, start, whole[len(part) :], b"")
    return None
