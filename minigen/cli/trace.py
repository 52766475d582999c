"""What the mask did at each step of an answer: as a table for `--explain`, and as a page for `--trace`.

This gathers the facts. trace.html puts them into words.
"""

import codecs
import itertools
import json
import math
import os
from collections.abc import Iterator
from importlib import resources

from minigen.automata import describe
from minigen.automata.texts import NO_TEXT
from minigen.cli.options import say
from minigen.constraint import JsonSchema
from minigen.core.errors import MinigenError
from minigen.core.job import Snapshot
from minigen.core.load import Json
from minigen.core.terms import Term, derive, derive_all
from minigen.engine.job import Job
from minigen.engine.reports import Report
from minigen.masks.token_guide import State, TokenGuide
from minigen.masks.trie import first_bytes
from minigen.policies.drops import last_drop
from minigen.policies.forcing import forced_at
from minigen.policies.tracker import progress_of

SHOWN_TOKENS, SHOWN_CHARACTERS = 10, 120
SETTINGS = ["top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"]


class Trace:
    """Of a finished request with `logprobs`. Probabilities are the model's own, before any penalty or temperature."""

    def __init__(self, job: Job) -> None:
        self.job, self.pieces = job, job.vocabulary.tokens
        self.names = {token: text for text, token in job.controls.items()} | dict.fromkeys(job.end_ids, "<end>")
        self.markers = {self.pieces[token]: text.encode() for token, text in self.names.items() if self.pieces[token]}

    def steps(self) -> Iterator[Json]:
        """One for each token of the result. Those that join the text up around a dropped repeat were not chosen."""
        job, decoder = self.job, codecs.getincrementaldecoder("utf-8")("replace")
        assert job.reports
        for before, snapshot in itertools.pairwise(job.history[: job.last.position + 1]):
            for token in snapshot.written:
                text = self.names.get(token) or decoder.decode(self.pieces[token])  # the characters that it completes
                step = {"name": self.name(token), "text": text, "end": snapshot.size, "rows": [], "kept": 1}
                step |= {"cause": "joining", "stage": progress_of(snapshot).stage}
                is_chosen = snapshot.written == (snapshot.token,) and (before.written or not before.position)
                yield step | self.choice(before, token, job.reports.at(before.position)) if is_chosen else step

    def choice(self, before: Snapshot, chosen: int, report: Report) -> Json:
        logprobs = dict(report.top) | dict(report.alternatives) | {chosen: report.logprob}
        rows = []
        for token in sorted(logprobs, key=lambda token: -logprobs[token]):
            why = self.why_forbidden(before, token, report.cause) if token in report.forbidden else None
            rows.append(
                {"name": self.name(token), "p": math.exp(logprobs[token]), "why": why, "chosen": token == chosen}
            )
        step = {"rows": rows, "allowed": report.allowed, "kept": min(report.kept, 1), "cause": report.cause}
        if not isinstance(guide := self.job.guide, TokenGuide):
            return step
        step |= {"place": self.place(before), "next": self.what_may_follow(guide, before.state.term)}
        step |= {"finish": describe.shortened(self.text(guide.completion(before.state)), SHOWN_CHARACTERS)}
        return step | {"needs": guide.cost(before.state), "left": self.job.max_tokens - before.position}

    def name(self, token: int) -> str:
        return self.names.get(token) or self.text(b"".join(self.pieces[token : token + 1])) or f"<{token}>"

    def text(self, data: bytes | bytearray, errors: str = "backslashreplace") -> str:
        """The automaton knows a marker by a byte that no text has."""
        for symbol, marker in self.markers.items():
            data = data.replace(symbol, marker)
        return data.decode(errors=errors)

    def why_forbidden(self, before: Snapshot, token: int, cause: str) -> Json | str:
        """The part of the token that fits, and what may follow that. Or else the name of another reason."""
        piece = b"".join(self.pieces[token : token + 1])
        if not piece and token not in self.job.end_ids:
            return "control token"
        if not isinstance(guide := self.job.guide, TokenGuide) or guide.advance(before.state, token):
            return cause
        if not piece:
            return "incomplete"
        term, can_finish = before.state.term, guide.index.completer.of
        fits = next(size for size in range(len(piece)) if not can_finish(derive_all(term, piece[: size + 1])))
        start = piece[:fits].decode(errors="ignore").encode()
        parts = {"after": self.text(start), "refused": self.text(piece[len(start) :], errors="replace")}
        return parts | self.what_may_follow(guide, derive_all(term, start))

    def what_may_follow(self, guide: TokenGuide, term: Term) -> Json:
        """For each byte that may come next, the text that must then be written: "yes" and "no", and not y and n."""
        options = []
        for byte in sorted(first_bytes(term)):
            if guide.index.completer.of(after := derive(term, byte)):
                options.append(self.text(bytes([byte]) + guide.jump_forward_text(State(after, NO_TEXT)), "ignore"))
        return {"options": options, "may_end": term.nullable}

    def place(self, before: Snapshot) -> list[str]:
        progress, request = progress_of(before), self.job.request
        if progress.cursor:
            return ["in the JSON at ", progress.cursor.place(self.job.text)]
        if progress.stage == "thought" or (progress.stage == "text" and not request.constraint):
            return ["in free text, which a marker ends"]
        if progress.stage == "call":
            return ["in the markup around a call"]
        if progress.stage != "answer" and (request.tools or isinstance(request.constraint, JsonSchema)):
            return ["before the answer"]
        return ["what is left must match ", describe.remaining(before.state.term, SHOWN_CHARACTERS)]

    def drops(self) -> Iterator[Json]:
        """The last first. One that lay inside a later one stands where that does."""
        drop, at, text = last_drop(self.job.last), self.job.last.size, self.job.text[: self.job.last.size]
        while drop.earlier:
            at = min(at, drop.offset)
            around = {"before": self.text(text[:at])[-60:], "after": self.text(text[at:])[:30]}
            yield around | {"at": at, "text": self.text(drop.text), "cause": drop.cause}
            drop = drop.earlier

    def as_json(self) -> Json:
        job, request, result = self.job, self.job.request, self.job.result
        assert result
        asked = {name: getattr(request, name) for name in ["prompt", "system", "tools", *SETTINGS]}
        if constraint := request.constraint:
            source = constraint._schema if isinstance(constraint, JsonSchema) else constraint._source
            asked["constraint"] = {"kind": type(constraint).__name__, "source": source}
        ended = {name: getattr(result, name) for name in ("text", "reasoning", "tool_calls", "finish_reason")}
        ended |= {"max_tokens": job.max_tokens, "spent": job.last.position, "last_cause": forced_at(job.last).cause}
        steps, drops = list(self.steps()), list(self.drops())[::-1]
        return asked | ended | {"temperature": job.params.temperature, "steps": steps, "drops": drops}


def explain(job: Job) -> None:
    say(f"{'step':>4}  {'token':<16}{'p':>7}{'allowed':>9}{'removed':>9}  {'stage':<9}{'also allowed':<28}notes")
    place = None
    for number, step in enumerate(Trace(job).steps(), 1):
        if step.get("place", place) != place:
            place = step["place"]
            say(f"{'':>6}{describe.shortened(''.join(place), 80)}")
        numbers, others, notes = "", [], [step["cause"]]
        if rows := step["rows"]:
            [chance] = [row["p"] for row in rows if row["chosen"]]
            numbers = f"{chance:>7.1%}{step['allowed']:>9}{1 - step['kept']:>9.1%}"
            others = [f"{row['name']!r} {row['p']:.1%}" for row in rows if not (row["why"] or row["chosen"])]
            if rows[0]["why"]:
                notes.append(f"the mask overruled {rows[0]['name']!r} {rows[0]['p']:.1%}")
        remarks = f"{step['stage']:<9}{', '.join(others[:2]):<26}  {', '.join(filter(None, notes))}"
        say(f"{number:>4}  {step['name']!r:<16}{numbers:25}  {remarks}".rstrip())


def write(path: str, job: Job | None) -> None:
    """Without a job, this only finds out whether the path can be written."""
    page = resources.files(__package__).joinpath("trace.html").read_text("utf-8")
    data = json.dumps(job and Trace(job).as_json(), separators=(",", ":"), default=str)
    try:
        is_new = not os.path.lexists(path)
        with open(path, "w" if job else "a", encoding="utf-8") as file:
            file.write(page.replace("TRACE_AS_JSON", data.replace("<", "\\u003c")) if job else "")  # no text ends it
        if is_new and not job:
            os.remove(path)
    except OSError as error:
        raise MinigenError(f"cannot write {path}: {error.strerror}") from error
