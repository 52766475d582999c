"""What a route is, and the reply of `choices` that the two older routes share."""

import dataclasses
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from minigen.core.load import Json
from minigen.core.vocabulary import Vocabulary
from minigen.engine.request import CallPiece, Logprob, Request, Result, Update
from minigen.server.fields import WITHOUT_EFFECT, BadField, Fields, answer_options

MAX_CHOICES = 128

News = Iterator[tuple[int, Update | Result]]  # by the index of a request: its updates, and then its result


class Route(ABC):
    """One call: the requests that its body asks for, and how to word their answers."""

    def __init__(self, fields: Fields, model: str, max_tokens: int, vocabulary: Vocabulary) -> None:
        self.model, self.vocabulary = model, vocabulary
        self.id, self.created = uuid.uuid4().hex, int(time.time())
        self.streamed = fields.take("stream", bool, False)
        self.streams_usage = bool(fields.inner("stream_options").take("include_usage"))
        self.requests = self.read(fields, answer_options(fields, max_tokens))
        fields.refuse_rest(*WITHOUT_EFFECT)

    @abstractmethod
    def read(self, fields: Fields, options: Json) -> list[Request]: ...

    @abstractmethod
    def reply(self, news: News) -> Json: ...

    @abstractmethod
    def events(self, news: News) -> Iterator[Json | str]: ...

    def failure(self, error: Json) -> Json:
        """The last event of a stream that failed."""
        return error

    def logprobs(self, entries: Sequence[Logprob]) -> list[Json]:
        def describe(token: int, logprob: float) -> Json:
            text = self.vocabulary.tokens[token] if token < len(self.vocabulary) else b""
            return {"token": text.decode(errors="replace"), "logprob": max(logprob, -9999.0), "bytes": list(text)}

        return [
            describe(token, own) | {"top_logprobs": [describe(*pair) for pair in top]} for token, own, top in entries
        ]


class Choices(Route):
    """A route whose reply holds one choice for each request."""

    prefix: str
    objects: tuple[str, str]  # what a reply and a chunk call themselves
    n = 1

    @abstractmethod
    def choice(self, index: int, update: Update) -> Json:
        """An update of a stream, or else a whole answer."""

    def repeated(self, requests: list[Request], fields: Fields) -> list[Request]:
        """Each request `n` times. The engine reads a shared prompt once. One seed would give one answer `n` times."""
        self.n = fields.take("n", int, 1)
        if not 1 <= self.n * len(requests) <= MAX_CHOICES:
            raise BadField("n", f"times the number of prompts must be from 1 to {MAX_CHOICES}")
        return [
            request if request.seed is None else dataclasses.replace(request, seed=(request.seed + copy) % 2**64)
            for request in requests
            for copy in range(self.n)
        ]

    def reply(self, news: News) -> Json:
        updates: list[list[Update]] = [[] for _ in self.requests]
        results = {}
        for index, item in news:
            if isinstance(item, Result):
                results[index] = item
            else:
                updates[index].append(item)
        choices = [self.choice(index, _joined(updates[index])) | _ending(results[index]) for index in sorted(results)]
        return self.frame(choices) | {"usage": self.usage(results)}

    def events(self, news: News) -> Iterator[Json | str]:
        nothing, results = Update(), {}
        for index in range(len(self.requests)):
            yield self.frame([self.choice(index, nothing)])
        for index, item in news:
            if isinstance(item, Result):
                results[index] = item
                yield self.frame([self.choice(index, nothing) | _ending(item)])
            else:
                yield self.frame([self.choice(index, item)])
        if self.streams_usage:
            yield self.frame([]) | {"usage": self.usage(results)}
        yield "[DONE]"

    def frame(self, choices: list[Json]) -> Json:
        head = {"id": f"{self.prefix}-{self.id}", "object": self.objects[self.streamed], "created": self.created}
        return head | {"model": self.model, "choices": choices}

    def usage(self, results: dict[int, Result]) -> Json:
        firsts = [results[index] for index in range(0, len(results), self.n)]  # a prompt counts once
        read = sum(result.prompt_tokens for result in firsts)
        written = sum(len(result.tokens) for result in results.values())
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in firsts)},
        }


def _ending(result: Result) -> Json:
    """A cut loop counts as a plain ending: the client's `parse` raises on "length", and would return nothing."""
    plain = "tool_calls" if result.tool_calls else "stop"
    reason = plain if result.finish_reason == "repetition" else result.finish_reason
    return {"finish_reason": reason, "minigen_finish_reason": result.finish_reason}


def _joined(updates: list[Update]) -> Update:
    pieces: dict[int, list[CallPiece]] = {}
    for update in updates:
        for piece in update.calls:
            pieces.setdefault(piece.index, []).append(piece)
    return Update(
        text="".join(update.text for update in updates),
        reasoning="".join(update.reasoning for update in updates),
        calls=tuple(call[0]._replace(arguments="".join(piece.arguments for piece in call)) for call in pieces.values()),
        logprobs=tuple(entry for update in updates for entry in update.logprobs),
    )
