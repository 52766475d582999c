"""What an answer shows: the text that no policy can take back, sorted by its stage, in whole characters."""

import codecs
import json
import secrets
from typing import Any, NamedTuple

from minigen.core.job import BaseJob
from minigen.engine.reports import Reports
from minigen.engine.request import CallPiece, Logprob, ToolCall, Update
from minigen.policies.duplicates import sampled_at
from minigen.policies.tracker import SHOWN, UNDECIDED, Segment, StageTracker, progress_of
from minigen.policies.unmarked_calls import UnmarkedCalls

FIELDS = {"thought": "reasoning", "text": "text", "answer": "text"}  # of an update, by stage


class Released(NamedTuple):
    update: Update
    offset: int  # how much of the text is out, with this update
    position: int  # and how many tokens' logprobs


class Output:
    """Its whole state is one list that only grows, so other threads may read it."""

    def __init__(
        self, tracker: StageTracker, reports: Reports | None, unmarked: UnmarkedCalls | None, opening: str
    ) -> None:
        self.tracker, self.reports, self.unmarked, self.opening = tracker, reports, unmarked, opening
        self.entries: list[Released] = []
        self._call_id = secrets.token_hex(10)

    def release(self, job: BaseJob, final: bool = False) -> None:
        """Hand on what no policy can take back or, at the end, all that there is."""
        _, offset, position = self.entries[-1] if self.entries else (None, 0, 0)
        end = self._final_end(job) if final else min(policy.before_output(job) for policy in job.policies)
        texts: dict[str, str] = {"text": "", "reasoning": ""}
        calls: list[CallPiece] = []
        index = 0  # of the next call
        for segment in self._segments(job):
            start, stop = max(segment.start, offset), min(segment.end, end)
            is_whole = final or segment.end < end
            text, used = codecs.utf_8_decode(job.text[start:stop], "replace", is_whole)
            if start + used < stop:
                end = start + used
            if segment.stage != "arguments":
                texts[FIELDS[segment.stage]] += text
                continue
            if text:
                calls.append(CallPiece(index, self._id_of(index), segment.name, text))
            index += 1
        for index, (name, arguments) in enumerate(self._unmarked_calls(job)):
            calls.append(CallPiece(index, self._id_of(index), name, json.dumps(arguments, ensure_ascii=False)))
        if not self.entries:
            texts["text"] = self.opening + texts["text"]
        logprobs, position = self._logprobs(job, position, end, final)
        update = Update(texts["text"], texts["reasoning"], tuple(calls), logprobs)
        if any(update):
            self.entries.append(Released(update, max(offset, end), position))

    def whole(self, job: BaseJob, field: str) -> str:
        """All of the `text` or the `reasoning`, once the job has ended."""
        if not job.last.done:  # it may stand in the middle of a rewind, before text that is already out
            return "".join(getattr(entry.update, field) for entry in self.entries)
        segments = [segment for segment in self._segments(job) if FIELDS.get(segment.stage) == field]
        written = "".join(job.text[segment.start : segment.end].decode(errors="replace") for segment in segments)
        return self.opening + written if field == "text" else written

    def logprobs(self) -> list[Logprob]:
        return [logprob for entry in self.entries for logprob in entry.update.logprobs]

    def calls(self, job: BaseJob) -> list[ToolCall]:
        """The calls whose arguments are complete."""
        first_pieces = {piece.index: piece for entry in self.entries for piece in entry.update.calls}.values()
        segments = [segment for segment in progress_of(job.last).earlier if segment.stage == "arguments"]
        arguments = [json.loads(job.text[segment.start : segment.end]) for segment in segments]
        arguments += [own for _, own in self._unmarked_calls(job)]
        return [ToolCall(piece.id, piece.name, own) for piece, own in zip(first_pieces, arguments)]

    def _id_of(self, index: int) -> str:
        return f"call_{self._call_id}{index:04}"

    def _unmarked_calls(self, job: BaseJob) -> list[tuple[str, Any]]:
        return self.unmarked.calls(job) if self.unmarked and job.last.done else []

    def _final_end(self, job: BaseJob) -> int:
        return job.last.size if job.last.done else self.tracker.before_output(job)

    def _segments(self, job: BaseJob) -> tuple[Segment, ...]:
        progress = progress_of(job.last)
        if self._unmarked_calls(job):
            return progress.earlier
        if progress.stage in SHOWN:
            return *progress.earlier, Segment(progress.stage, progress.start, job.last.size, progress.name)
        if progress.stage in UNDECIDED:  # if it ends here, it was no marker after all
            return *progress.earlier, Segment("text", progress.start, job.last.size, "")
        return progress.earlier

    def _logprobs(self, job: BaseJob, position: int, end: int, final: bool) -> tuple[tuple[Logprob, ...], int]:
        """Those of the tokens after `position` whose text is out. One without text waits for the next that has some."""
        if self.reports is None:
            return (), position
        last = position
        for index in range(position + 1, job.last.position + 1):
            if not final and job.history[index].size > end:
                break
            if final or job.history[index].size > job.history[index - 1].size:
                last = index
        logprobs = []
        for snapshot in job.history[position + 1 : last + 1]:
            for token in snapshot.written:
                report = self.reports.at(sampled_at(snapshot) - 1)
                logprobs.append(Logprob(token, report.logprob, report.top[: self.reports.count]))
        return tuple(logprobs), last
