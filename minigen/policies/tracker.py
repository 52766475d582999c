"""Which stage an answer is in, and where the earlier ones lie. The other policies and the output go by this."""

from typing import Literal, NamedTuple

from minigen.chat.stages import MAX_GAP, WHITESPACE, Stages
from minigen.core.job import BaseJob, Policy, Snapshot
from minigen.masks.token_guide import TokenGuide
from minigen.policies.cursor import Cursor

MAX_TRIMMED = 64  # bytes of whitespace before a marker

# "start", "opening" and "choice" last until the text shows what comes; "gap" and "call" are only markup.
Stage = Literal["start", "opening", "thought", "gap", "choice", "text", "answer", "call", "arguments"]
SHOWN = ("thought", "text", "answer", "arguments")
UNDECIDED = ("start", "opening", "choice")


class Segment(NamedTuple):
    stage: Stage
    start: int
    end: int
    name: str  # of the tool, for arguments


class Progress(NamedTuple):
    stage: Stage
    start: int = 0  # of this stage
    earlier: tuple[Segment, ...] = ()
    name: str = ""
    cursor: Cursor | None = None  # in a stage of JSON

    def then(self, stage: Stage, start: int, end: int | None = None) -> "Progress":
        """The next stage. With an `end`, this one has had something to show."""
        shown = () if end is None else (Segment(self.stage, self.start, end, self.name),)
        return Progress(stage, start, self.earlier + shown)


def progress_of(snapshot: Snapshot) -> Progress:
    return snapshot.policy_states[StageTracker]


class StageTracker(Policy):
    initial_state = Progress("start")

    def __init__(self, stages: Stages | None, guide: TokenGuide | None, is_json: bool, strips_space: bool) -> None:
        """Without `stages`, the whole answer is free text."""
        self.stages, self.guide, self.is_json, self.strips_space = stages, guide, is_json, strips_space
        self._call_head = stages.call_head() if stages and stages.calls.tools else None

    def next_state(self, job: BaseJob, before: Snapshot, snapshot: Snapshot) -> Progress:
        def is_free_string(offset: int) -> bool:
            return self.guide is not None and self.guide.is_free_string(
                before.state, bytes(job.text[before.size : offset])
            )

        progress = progress_of(before)
        while True:
            cursor = progress.cursor and progress.cursor.advance(
                job.text, max(before.size, progress.start), is_free_string
            )
            if cursor is not progress.cursor:
                progress = progress._replace(cursor=cursor)
            if not (following := self._next_stage(progress, job.text, before.size)):
                return progress
            progress = following

    def _next_stage(self, progress: Progress, text: bytearray, new: int) -> Progress | None:
        """The stage after this one, if the text has reached it. Bytes before `new` have been searched already."""
        stages, start = self.stages, progress.start
        if start == len(text) or progress.stage == "answer":
            return None
        if progress.stage == "start":
            skipped = int(self.strips_space and text.startswith(b" "))
            return progress.then(self._first_stage(), skipped)
        if stages is None:
            return None
        lead = text[start : start + MAX_GAP]
        first = start + len(lead) - len(lead.lstrip(stages.lead))  # where a marker that opens the answer would stand
        match progress.stage:
            case "opening" if text.startswith(stages.opener, first):
                return progress.then("thought", first + len(stages.opener))
            case "opening" if not stages.opener.startswith(text[first:]):
                return progress.then("choice", start)
            case "thought" if text[start] in WHITESPACE and stages.thought != "continued":
                return progress._replace(start=start + 1)
            case "thought" if found := _find(text, stages.ends_of["thought"], start, new):
                end = _trimmed(text, start, found.start)
                return progress.then("gap", found.stop, end)
            case "gap":
                return (
                    progress._replace(start=start + 1) if text[start] in stages.gap else progress.then("choice", start)
                )
            case "choice" if stages.calls.required or text.startswith(tuple(stages.call_starts), first):
                return progress.then("call", first)
            case "choice" if not any(call.startswith(text[first:]) for call in stages.call_starts):
                following = progress.then("text" if stages.is_prose else "answer", start)
                return _with_cursor(following, text, new) if self.is_json else following
            case "text" if found := _find(text, stages.ends_of["text"], start, new):
                return progress.then("call", found.start, end=_trimmed(text, start, found.start))
            case "call" if self._call_head and (head := self._call_head.match(text, start)):
                return _with_cursor(progress.then("arguments", head.end()), text, new)._replace(name=head[1].decode())
            case "arguments" if progress.cursor and progress.cursor.end:
                return progress.then("call", progress.cursor.end, end=progress.cursor.end)
        return None

    def _first_stage(self) -> Stage:
        if self.stages is None:
            return "text"
        if not self.stages.may_think:
            return "choice"
        return "opening" if self.stages.thought == "optional" else "thought"

    def before_output(self, job: BaseJob) -> int:
        progress = progress_of(job.last)
        if progress.cursor and progress.cursor.frames and progress.cursor.string_start is None:
            return _trimmed(job.text, progress.start, job.last.size)  # a list may yet be closed before this whitespace
        return self.shown_end(job, job.last)

    def shown_end(self, job: BaseJob, snapshot: Snapshot) -> int:
        """Where the text ends, less what may yet turn out to be a marker or the whitespace before one."""
        progress = progress_of(snapshot)
        if progress.stage in UNDECIDED:
            return progress.start
        if self.stages and (markers := self.stages.ends_of.get(progress.stage)):
            end = min(before_any_part(job.text, marker, progress.start, snapshot.size) for marker in markers)
            return _trimmed(job.text, progress.start, end)
        return snapshot.size


def before_any_part(text: bytearray, word: bytes, start: int, end: int) -> int:
    """Where `text[start:end]` ends, less any last bytes that are the start of `word`."""
    at = max(start, end - len(word) + 1)
    while (at := text.find(word[0], at, end)) >= 0:
        if word.startswith(text[at:end]):
            return at
        at += 1
    return end


def _with_cursor(progress: Progress, text: bytearray, new: int) -> Progress:
    """A stage may have begun before the new bytes, while it was not yet known to be JSON."""
    return progress._replace(cursor=Cursor().advance(text[:new], progress.start) if progress.start < new else Cursor())


def _find(text: bytearray, markers: set[bytes], start: int, new: int) -> range | None:
    """Where one of these markers stands, if the new bytes have completed one."""
    for marker in markers:
        if (at := text.find(marker, max(start, new - len(marker) + 1))) >= 0:
            return range(at, at + len(marker))
    return None


def _trimmed(text: bytearray, start: int, end: int) -> int:
    start = max(start, end - MAX_TRIMMED)
    return start + len(text[start:end].rstrip(WHITESPACE))
