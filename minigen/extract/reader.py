"""Run questions on chunks of a text, as one batch, and turn the answers into nodes."""

import bisect
import collections
import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from minigen.chat.messages import with_system
from minigen.constraint import JsonSchema
from minigen.core.errors import MinigenError, RequestError
from minigen.engine.request import Prompt, Request, Result
from minigen.extract.chunks import Span, cut, paragraphs, whole_records
from minigen.extract.grounding import Grounder
from minigen.extract.mentions import HALF_WIDTH
from minigen.extract.nodes import Node, loads
from minigen.extract.questions import SHORT_TEXT, Query, Question, allowed

ProgressCallback = Callable[[int, int], object]  # is told how many chunks have been read, and of how many
BATCHES_AHEAD = 3  # of requests that are open, so that the batch stays full while one long answer is awaited
MIN_TOKENS = 16  # for a chunk and its answer
FULL_WIDTH_NUMBER = re.compile("[０-９]+(?:[，．][０-９]+)*")  # Granite reads ４５，０００ as 4500, and 45,000 rightly
KEY_OR_SCALAR = re.compile(rb'"(?:[^"\\]|\\.)*"(?P<colon>\s*:)?|[^\s"\[\]{},]+')


@dataclass(frozen=True, eq=False)
class ChunkRequest:
    question: Any  # a `Question` or a `Query`
    chunk: Span
    constraint: JsonSchema


class Reader:
    def __init__(self, engine: Any, text: str, options: dict[str, Any], progress: ProgressCallback | None) -> None:
        """`engine` is an `Engine`, which a later layer defines."""
        self.engine, self.text, self.progress = engine, text, progress
        self.options: dict[str, Any] = {"thinking": False, "show_schema": False} | options
        self.max_tokens = Request("?", **self.options).max_tokens  # which also checks the options
        self.system = self.options.pop("system", None)
        self.can_chat = engine.tokenize("?") != engine.tokenize("?", raw=True)
        self.results: list[Result[Any]] = []
        self.written: list[tuple[str, Node]] = []  # every scalar of every answer, with its pointer
        self.total = 0  # requests, with those that are still to run

    def size_of(self, question: Question, text: str = "") -> int:
        return len(self.engine.tokenize(self.prompt(question, text), **self.options))

    def requests(self, question: Question, by_paragraph: bool = False) -> list[ChunkRequest]:
        """One for each chunk, which leaves room for `max_tokens`, or else for half of what the question leaves."""
        shape, unused = question.node.shape, self.engine.context - self.size_of(question)
        if unused < MIN_TOKENS:
            raise RequestError(
                f"the schema, instructions and examples leave no room in a context of {self.engine.context} tokens"
            )
        longest = self.engine.context - min(self.max_tokens, unused // 2)

        def fits(chunk: str) -> bool:
            return self.size_of(question, chunk) <= longest

        parts = (paragraphs if by_paragraph else whole_records)(self.text, (0, len(self.text)), question.size)
        # Labels have no place in the text, so one that was read twice could not be told from two equal ones.
        overlaps = not (shape.is_list and shape.item.is_only_labels)
        chunks = [chunk for part in parts for chunk in cut(self.text, part, question.size, fits, overlaps)]
        constraint = shape.constraint(question.wrapped(allowed(shape, question.skips_lists, len(chunks) > 1)))
        return [ChunkRequest(question, chunk, constraint) for chunk in chunks if self.text[slice(*chunk)].strip()]

    def read(self, requests: list[ChunkRequest], is_optional: bool = True) -> Iterator[tuple[ChunkRequest, Node]]:
        return ((request, self._node(request, result)) for request, result in self.results_of(requests, is_optional))

    def results_of(
        self, requests: list[ChunkRequest], is_optional: bool = True
    ) -> Iterator[tuple[ChunkRequest, Result[Any]]]:
        """The answers, in order. Only a few requests exist at a time, so a long text costs little memory.

        If `is_optional`, a question for which the context or the budget is too small is passed over.
        """
        streams: collections.deque[tuple[ChunkRequest, Any]] = collections.deque()
        self.total += len(requests)
        try:
            for number, request in enumerate(requests, 1):
                try:
                    streams.append((request, self._start(request)))
                except MinigenError:
                    if not is_optional:
                        raise
                    self.total -= 1
                most_open = BATCHES_AHEAD * self.engine.max_batch if number < len(requests) else 0
                while len(streams) > most_open:
                    yield from self._finish(*streams.popleft())
        finally:
            for _, stream in streams:
                stream.close()

    def _finish(self, request: ChunkRequest, stream: Any) -> Iterator[tuple[ChunkRequest, Result[Any]]]:
        with stream, contextlib.suppress(MinigenError):  # its result tells of a failure
            list(stream)
        self.results.append(replace(stream.result, value=None, logprobs=None))
        if self.progress:
            self.progress(len(self.results), self.total)
        if stream.result.finish_reason not in ("error", "cancelled"):
            yield request, stream.result

    def _start(self, request: ChunkRequest) -> Any:
        text = self.text[slice(*request.chunk)]
        # A table's JSON may well have a token for each character of the text, and no default should cut it off.
        wanted = self.options.get("max_tokens", max(self.max_tokens, min(len(text), SHORT_TEXT)))
        max_tokens = min(wanted, self.engine.context - self.size_of(request.question, text))
        options = self.options | {"constraint": request.constraint, "max_tokens": max_tokens, "logprobs": 0}
        return self.engine.stream(self.prompt(request.question, text), **options)

    def prompt(self, question: Question | Query, text: str) -> Prompt:
        legible = FULL_WIDTH_NUMBER.sub(lambda number: number[0].translate(HALF_WIDTH), text)
        messages = with_system(question.messages(legible), self.system)
        if self.can_chat:
            return messages
        return self.engine._encode_plainly("".join(message["content"] + "\n\n" for message in messages))

    def _node(self, request: ChunkRequest, result: Result[Any]) -> Node:
        question, value = request.question, loads(result.text)
        node = Node.of(question.node.declared, value[question.key] if question.key else value, request.chunk)
        for (_, leaf), likelihood in zip(node.leaves(), self._likelihoods(result)):
            leaf.likelihood = likelihood
        self.written += node.leaves(question.pointer)
        Grounder(self.text, request.chunk).place(node)
        return node

    def _likelihoods(self, result: Result[Any]) -> Iterator[float]:
        """For each scalar of the answer, the probability that the model gave to its tokens."""
        assert result.logprobs is not None
        answer = result.text.encode()
        ends = list(itertools.accumulate(len(self.engine.vocabulary.tokens[entry.token]) for entry in result.logprobs))
        skipped = ends[-1] - len(answer)  # a thought, or a space that the decoder drops
        for scalar in KEY_OR_SCALAR.finditer(answer):
            if not scalar["colon"]:
                first = bisect.bisect_right(ends, skipped + scalar.start())
                last = bisect.bisect_left(ends, skipped + scalar.end())
                yield math.exp(sum(entry.logprob for entry in result.logprobs[first : last + 1]))
