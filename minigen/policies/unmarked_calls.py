"""Models often write a call as bare JSON, without their own markers. If that is the whole answer, it counts as one."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from minigen.core.job import BaseJob, Policy
from minigen.core.load import Json
from minigen.core.terms import Term, derive_all
from minigen.policies.tracker import progress_of

FENCED = re.compile(rb"\s*```\w*(.*)```\s*", re.DOTALL)
KEYS = [b"name", b"type", b"function", b"arguments", b"parameters", b"id"]
STARTS = [
    b'%s%s{"%s"' % (fence, bracket, key)
    for fence in (b"", b"```", b"```json")
    for bracket in (b"", b"[")
    for key in KEYS
]
LOOKED_AT = 100  # bytes


@dataclass(eq=False)
class UnmarkedCalls(Policy):
    tools: dict[str, Term]
    several: bool

    def before_output(self, job: BaseJob) -> int:
        """An answer that starts like a call is held back until it has ended."""
        start = self._text_start(job)
        begun = b"".join(job.text[start : min(start + LOOKED_AT, job.last.size)].split())
        return start if any(begun.startswith(call) or call.startswith(begun) for call in STARTS) else job.last.size

    def _text_start(self, job: BaseJob) -> int:
        progress = progress_of(job.last)
        is_first_text = progress.stage == "text" and all(segment.stage == "thought" for segment in progress.earlier)
        return progress.start if is_first_text else job.last.size

    def calls(self, job: BaseJob) -> list[tuple[str, Any]]:
        """The name and arguments of each, if the finished answer is nothing but valid calls."""
        text = bytes(job.text[self._text_start(job) : job.last.size])
        with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            written = json.loads(found[1] if (found := FENCED.fullmatch(text)) else text)
            calls = [self._call(each) for each in (written if isinstance(written, list) else [written])]
            return calls if self.several or len(calls) == 1 else []
        return []

    def _call(self, written: Json) -> tuple[str, Any]:
        call = written["function"] if isinstance(written.get("function"), dict) else written
        arguments = call.get("arguments", call.get("parameters"))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        is_valid = derive_all(self.tools[call["name"]], json.dumps(arguments, ensure_ascii=False).encode()).nullable
        if not is_valid or not {key.encode() for key in call} <= set(KEYS):
            raise ValueError
        return call["name"], arguments
