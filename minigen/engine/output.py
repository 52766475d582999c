"""What an answer shows: the text that no policy can take back, sorted by its stage, in whole characters."""

import codecs
import json
import secrets
from typing import NamedTuple

from minigen.core.job import Job
from minigen.engine.request import CallPiece, Logprob, ToolCall, Update
from minigen.policies.duplicates import drawn_at, tokens_of
from minigen.policies.reading import SHOWN, UNDECIDED, Reading, Span, place_of
from minigen.policies.reports import Reports

FIELDS = {"thought": "reasoning", "text": "text", "answer": "text"}  # of an update, by stage


class Entry(NamedTuple):
    update: Update
    offset: int  # how much of the text is out, with this update
    position: int  # and how many tokens' logprobs


class Output:
    """Its whole state is one list that only grows, so other threads may read it, and an interruption loses nothing."""

    def __init__(self, reading: Reading, reports: Reports | None) -> None:
        self.reading, self.reports = reading, reports
        self.entries: list[Entry] = []
        self._call_id = secrets.token_hex(10)

    def release(self, job: Job, final: bool = False) -> None:
        """Hand on what is settled or, at the end, all that there is."""
        _, offset, position = self.entries[-1] if self.entries else (None, 0, 0)
        end = self._final_end(job) if final else min(policy.settled(job) for policy in job.policies)
        texts: dict[str, str] = {"text": "", "reasoning": ""}
        calls: list[CallPiece] = []
        index = 0  # of the next call
        for span in self._spans(job):
            start, stop = max(span.start, offset), min(span.end, end)
            is_whole = final or span.end < end
            text, used = codecs.utf_8_decode(job.text[start:stop], "replace", is_whole)
            if start + used < stop:
                end = start + used
            if span.stage != "arguments":
                texts[FIELDS[span.stage]] += text
                continue
            if text:
                calls.append(CallPiece(index, f"call_{self._call_id}{index:04}", span.name, text))
            index += 1
        logprobs, position = self._logprobs(job, position, end, final)
        update = Update(texts["text"], texts["reasoning"], tuple(calls), logprobs)
        if any(update):
            self.entries.append(Entry(update, max(offset, end), position))

    def whole(self, job: Job, field: str) -> str:
        """All of the `text` or the `reasoning`, once the job has ended."""
        if not job.last.done:  # it may stand in the middle of a rewind, before text that is already out
            return "".join(getattr(entry.update, field) for entry in self.entries)
        spans = [span for span in self._spans(job) if FIELDS.get(span.stage) == field]
        return "".join(job.text[span.start : span.end].decode(errors="replace") for span in spans)

    def logprobs(self) -> list[Logprob]:
        return [logprob for entry in self.entries for logprob in entry.update.logprobs]

    def calls(self, job: Job) -> list[ToolCall]:
        """The calls whose arguments are complete."""
        first_pieces = {piece.index: piece for entry in self.entries for piece in entry.update.calls}.values()
        spans = [span for span in place_of(job.last).earlier if span.stage == "arguments"]
        pairs = zip(first_pieces, spans)
        return [ToolCall(piece.id, piece.name, json.loads(job.text[span.start : span.end])) for piece, span in pairs]

    def _final_end(self, job: Job) -> int:
        return job.last.size if job.last.done else self.reading.settled(job)

    def _spans(self, job: Job) -> tuple[Span, ...]:
        place = place_of(job.last)
        if place.stage in SHOWN:
            return *place.earlier, Span(place.stage, place.start, job.last.size, place.name)
        if place.stage in UNDECIDED:  # if it ends here, it was no marker after all
            return *place.earlier, Span("text", place.start, job.last.size, "")
        return place.earlier

    def _logprobs(self, job: Job, position: int, end: int, final: bool) -> tuple[tuple[Logprob, ...], int]:
        """Those of the tokens after `position` whose text is out. One without text waits for the next that has some."""
        if self.reports is None:
            return (), position
        last = position
        for index in range(position + 1, job.last.position + 1):
            if not final and job.trail[index].size > end:
                break
            if final or job.trail[index].size > job.trail[index - 1].size:
                last = index
        logprobs = []
        for point in job.trail[position + 1 : last + 1]:
            for token in tokens_of(point):
                report = self.reports.at(drawn_at(point) - 1)
                assert report
                logprobs.append(Logprob(token, report.logprob, report.top[: self.reports.count]))
        return tuple(logprobs), last
