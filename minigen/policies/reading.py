"""Which stage an answer is in, and where the earlier ones lie. The other policies and the output go by this note."""

from typing import Literal, NamedTuple

from minigen.automata.job_guide import JobGuide
from minigen.chat.stages import MAX_GAP, WHITESPACE, Stages
from minigen.core.job import Job, Point, Policy
from minigen.policies.cursor import Cursor

MAX_TRIMMED = 64  # bytes of whitespace before a marker

# "start", "opening" and "choice" last until the text shows what comes; "gap" and "call" are only markup.
Stage = Literal["start", "opening", "thought", "gap", "choice", "text", "answer", "call", "arguments"]
SHOWN = ("thought", "text", "answer", "arguments")
UNDECIDED = ("start", "opening", "choice")


class Span(NamedTuple):
    stage: Stage
    start: int
    end: int
    name: str  # of the tool, for arguments


class Place(NamedTuple):
    stage: Stage
    start: int = 0  # of this stage
    earlier: tuple[Span, ...] = ()
    name: str = ""
    cursor: Cursor | None = None  # in a stage of JSON

    def then(self, stage: Stage, start: int, end: int | None = None) -> "Place":
        """The next stage. With an `end`, this one has had something to show."""
        shown = () if end is None else (Span(self.stage, self.start, end, self.name),)
        return Place(stage, start, self.earlier + shown)


def place_of(point: Point) -> Place:
    return point.notes[Reading]


class Reading(Policy):
    first_note = Place("start")

    def __init__(self, stages: Stages | None, guide: JobGuide, is_json: bool, strips_space: bool) -> None:
        """Without `stages`, the whole answer is free text."""
        self.stages, self.guide, self.is_json, self.strips_space = stages, guide, is_json, strips_space
        self._call_head = stages.call_head() if stages and stages.calls.tools else None

    def note(self, job: Job, before: Point, point: Point) -> Place:
        place = place_of(before)
        while True:
            cursor = place.cursor and place.cursor.advance(job.text, max(before.size, place.start))
            if cursor is not place.cursor:
                place = place._replace(cursor=cursor)
            if not (following := self._next_stage(place, job.text, before.size)):
                break
            place = following
        cursor = place.cursor
        if cursor and cursor.may_become_prose() and self.guide.is_prose(point.state):
            return place._replace(cursor=cursor._replace(last_prose=point.size))
        return place

    def _next_stage(self, place: Place, text: bytearray, new: int) -> Place | None:
        """The stage after this one, if the text has reached it. Bytes before `new` have been searched already."""
        stages, start = self.stages, place.start
        if start == len(text) or place.stage == "answer":
            return None
        if place.stage == "start":
            skipped = int(self.strips_space and text.startswith(b" "))
            return place.then(self._first_stage(), skipped)
        if stages is None:
            return None
        lead = text[start : start + MAX_GAP]
        first = start + len(lead) - len(lead.lstrip(stages.lead))  # where a marker that opens the answer would stand
        match place.stage:
            case "opening" if text.startswith(stages.opener, first):
                return place.then("thought", first + len(stages.opener))
            case "opening" if not stages.opener.startswith(text[first:]):
                return place.then("choice", start)
            case "thought" if text[start] in WHITESPACE and stages.thought != "continued":
                return place._replace(start=start + 1)
            case "thought" if found := _find(text, stages.ends_of["thought"], start, new):
                end = _trimmed(text, start, found.start)
                return place.then("gap", found.stop, end)
            case "gap":
                return place._replace(start=start + 1) if text[start] in stages.gap else place.then("choice", start)
            case "choice" if stages.calls.required or text.startswith(tuple(stages.call_starts), first):
                return place.then("call", first)
            case "choice" if not any(call.startswith(text[first:]) for call in stages.call_starts):
                following = place.then("text" if stages.is_prose else "answer", start)
                return _with_cursor(following, text, new) if self.is_json else following
            case "text" if found := _find(text, stages.ends_of["text"], start, new):
                return place.then("call", found.start, end=_trimmed(text, start, found.start))
            case "call" if self._call_head and (head := self._call_head.match(text, start)):
                return _with_cursor(place.then("arguments", head.end()), text, new)._replace(name=head[1].decode())
            case "arguments" if place.cursor and place.cursor.end:
                return place.then("call", place.cursor.end, end=place.cursor.end)
        return None

    def _first_stage(self) -> Stage:
        if self.stages is None:
            return "text"
        if not self.stages.may_think:
            return "choice"
        return "opening" if self.stages.thought == "optional" else "thought"

    def settled(self, job: Job) -> int:
        place = place_of(job.last)
        if place.cursor and place.cursor.frames and place.cursor.string_start is None:
            return _trimmed(job.text, place.start, job.last.size)  # a list may yet be closed before this whitespace
        return self.shown_end(job, job.last)

    def shown_end(self, job: Job, point: Point) -> int:
        """Where the text ends, less what may yet turn out to be a marker or the whitespace before one."""
        place = place_of(point)
        if place.stage in UNDECIDED:
            return place.start
        if self.stages and (markers := self.stages.ends_of.get(place.stage)):
            end = min(before_any_part(job.text, marker, place.start, point.size) for marker in markers)
            return _trimmed(job.text, place.start, end)
        return point.size


def before_any_part(text: bytearray, word: bytes, start: int, end: int) -> int:
    """Where `text[start:end]` ends, less any last bytes that are the start of `word`."""
    at = max(start, end - len(word) + 1)
    while (at := text.find(word[0], at, end)) >= 0:
        if word.startswith(text[at:end]):
            return at
        at += 1
    return end


def _with_cursor(place: Place, text: bytearray, new: int) -> Place:
    """A stage may have begun before the new bytes, while it was not yet known to be JSON."""
    return place._replace(cursor=Cursor().advance(text[:new], place.start) if place.start < new else Cursor())


def _find(text: bytearray, markers: set[bytes], start: int, new: int) -> range | None:
    """Where one of these markers stands, if the new bytes have completed one."""
    for marker in markers:
        if (at := text.find(marker, max(start, new - len(marker) + 1))) >= 0:
            return range(at, at + len(marker))
    return None


def _trimmed(text: bytearray, start: int, end: int) -> int:
    start = max(start, end - MAX_TRIMMED)
    return start + len(text[start:end].rstrip(WHITESPACE))
