"""Everything that a caller can ask of a loaded model."""

from __future__ import annotations

import asyncio
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

import mlx.core as mx

from minigen.api import acting
from minigen.api.options import ActOptions, ClassifyOptions, ExtractOptions, GenerateOptions
from minigen.api.runner import Runner
from minigen.api.stream import Stream
from minigen.constraint import Constraint
from minigen.core.errors import MinigenError, RequestError
from minigen.core.load import Json
from minigen.engine.job import Job, describe
from minigen.engine.plan import plan_for
from minigen.engine.prompts import EncodedPrompt, Prompter
from minigen.engine.request import Prompt, Request, Result, Tool
from minigen.engine.scheduler import Scheduler
from minigen.engine.scoring import ANY_END_TOKEN, Scorer
from minigen.extract import extraction
from minigen.models.config import Config

if TYPE_CHECKING:
    from typing_extensions import TypeForm, TypeVar

    T = TypeVar("T", default=Any)  # of a result's value
    Form: TypeAlias = Constraint[T] | TypeForm[T] | Json | None

NOT_FOR_CLASSIFY = {"temperature", "top_k", "top_p", "min_p", "logit_bias", "thinking", "thinking_tokens"}
NOT_FOR_CLASSIFY |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}


class Engine(Runner):
    """A loaded model and its batch. Get one from `load`. Every method may be called from any thread."""

    def __init__(self, batch: Scheduler, stream: mx.Stream, config: Config, prompter: Prompter) -> None:
        super().__init__(batch, stream)
        self._config, self._prompter = config, prompter
        self.vocabulary = prompter.tokenizer.vocabulary
        self.max_batch = batch.max_batch
        self.context = min(config.context, batch.limits.kv_tokens)  # for a prompt and its answer together
        self._jobs: weakref.WeakSet[Job] = weakref.WeakSet()

    def __enter__(self) -> Self:
        self._batch.check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def running(self) -> int:
        return len(self._batch.running)

    @property
    def waiting(self) -> int:
        return len(self._batch.waiting)

    def generate(self, prompt: Prompt, *, constraint: Form[T] = None, **options: Unpack[GenerateOptions]) -> Result[T]:
        """Answer one prompt. The options are those of `Request`."""
        with self.stream(prompt, constraint=constraint, **options) as stream:
            self._wait_for(stream._job)
            for _ in stream:  # raises the job's error, if it has one
                pass
        assert stream.result
        return stream.result

    async def agenerate(
        self, prompt: Prompt, *, constraint: Form[T] = None, **options: Unpack[GenerateOptions]
    ) -> Result[T]:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        job = await asyncio.to_thread(lambda: self._prepare(Request(prompt, constraint=constraint, **options)))
        self._batch.submit(job)
        stream = Stream[Any](self, job)
        async for _ in stream:
            pass
        assert stream.result
        return stream.result

    def stream(self, prompt: Prompt, *, constraint: Form[T] = None, **options: Unpack[GenerateOptions]) -> Stream[T]:
        """Like `generate`, but yields the text in pieces as it is written."""
        return Stream(self, self.submit(Request(prompt, constraint=constraint, **options)))

    def generate_batch(self, requests: Iterable[Request]) -> list[Result[Any]]:
        """Run requests together. One that fails gets an "error" result, and the rest still finish."""
        self._batch.check_open()
        entries: list[Job | Result[Any]] = []
        try:
            for request in requests:
                try:
                    entries.append(self.submit(request))
                except MinigenError as error:
                    entries.append(Result("", None, [], "error", describe(error)))
            return [self._wait_for(entry) if isinstance(entry, Job) else entry for entry in entries]
        finally:
            for entry in entries:
                if isinstance(entry, Job):
                    self._batch.cancel(entry)  # has no effect on one that has ended

    def act(
        self,
        prompt: Prompt,
        tools: Sequence[Tool],
        *,
        max_rounds: int = 8,
        constraint: Form[T] = None,
        **options: Unpack[ActOptions],
    ) -> Result[T]:
        """Generate and run the calls, until the model answers without one. docs/tools.md describes how."""
        return acting.act(self.generate, prompt, tools, max_rounds, {"constraint": constraint, **options})

    def extract(self, text: str, schema: Form[T] | bool | str | bytes, **options: Unpack[ExtractOptions]) -> Result[T]:
        """Fill a schema from a text of any length. docs/extract.md describes how."""
        return extraction.extract(self, text, schema, **options)

    def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        """The ids that `generate` would feed."""
        self._batch.check_open()
        return self._prompter.encode(Request(prompt, **options)).tokens

    def logits(self, tokens: Sequence[int]) -> mx.array:
        """The model's logits after each of these ids, in float32: [tokens, vocabulary]."""
        ids = self._checked_ids(tokens)
        return self._scorer("tokens", len(ids)).logits(ids)

    def hidden_states(self, tokens: Sequence[int]) -> list[mx.array]:
        """What enters the first layer, and then what leaves each layer, in float32: each [tokens, hidden]."""
        ids = self._checked_ids(tokens)
        return self._scorer("tokens", len(ids)).hidden_states(ids)

    def score(self, prompt: Prompt, texts: Iterable[str], **options: Any) -> list[float]:
        """For each text, the summed log-probability of its canonical tokens after the prompt, without an end token."""
        return self._scores(prompt, _checked_texts("texts", texts), options, ending=())

    def classify(self, prompt: Prompt, labels: Iterable[str], **options: Unpack[ClassifyOptions]) -> dict[str, float]:
        """Each label's probability among them, likeliest first. It is that of the label and then an end token."""
        if not (listed := list(dict.fromkeys(_checked_texts("labels", labels)))):
            raise RequestError("labels is empty")
        if unused := [name for name, value in options.items() if value and name in NOT_FOR_CLASSIFY]:
            raise RequestError(
                f"classify gives the model's own probabilities for a first answer, so it takes no {unused[0]}"
            )
        scores = self._scores(prompt, listed, dict(options), ending=(ANY_END_TOKEN,))
        ranked = sorted(zip(listed, scores), key=lambda pair: -pair[1])
        odds = {label: math.exp(score - ranked[0][1]) for label, score in ranked}
        total = sum(odds.values())
        return {label: own / total for label, own in odds.items()}

    def _scores(
        self, prompt: Prompt, texts: list[str], options: dict[str, Any], ending: tuple[int, ...]
    ) -> list[float]:
        if options.get("thinking") is None and not options.get("thinking_tokens"):
            options["thinking"] = False  # or the texts would be scored as the start of a thought
        request = Request(prompt, **options)
        tokens, starts_text, _ = self._encode(request)
        space = " " if starts_text and self.vocabulary.strips_space else ""
        # Words are trained with their space before them, so a prompt's last space belongs to each text.
        is_text = isinstance(request.prompt, str) or request.continue_final_message
        if is_text and not starts_text and len(tokens) > 1 and self.vocabulary.tokens[tokens[-1]] == b" ":
            tokens, space = tokens[:-1], " "
        encodings = []
        for text in texts:
            encodings.append(self._prompter.tokenizer.canonical((text and space + text).encode(errors="surrogatepass")))
            if text and not encodings[-1]:
                raise RequestError(f"{text!r:.40} has a character that this tokenizer cannot write")
        length = len(tokens) + max(map(len, encodings), default=0)
        scorer = self._scorer("the prompt and the longest text", length)
        return scorer.scores(tokens, [each + ending for each in encodings], self.vocabulary.eos_ids)

    def submit(self, request: Request) -> Job:
        """Check a request and queue it. It moves on as `step` is called, until `job.result` is set."""
        job = self._prepare(request)
        self._batch.submit(job)
        return job

    def step(self) -> None:
        """Run one step for all requests."""
        self._batch.check_open()
        self._thread.step_once()

    def follow(self, job: Job, notify: Callable[[], object]) -> None:
        """Keep stepping until a job ends, and call `notify` on the engine's thread whenever it may have more."""
        self._check_own(job, "follow")
        self._follow(job, notify)

    def cancel(self, job: Job) -> None:
        """End a request now. Its result keeps the text so far."""
        self._check_own(job, "cancel")
        self._cancel(job)

    def _prepare(self, request: Request) -> Job:
        if not isinstance(request, Request):
            raise RequestError(f"expected a minigen.Request, not {type(request).__name__}")
        encoded = self._encode(request)
        self._check_ids("logit_bias", request.logit_bias or (), len(self.vocabulary))
        length, context, kv_tokens = len(encoded.tokens), self._config.context, self._batch.limits.kv_tokens
        if length >= context:
            raise RequestError(f"prompt has {length} tokens, which leaves no room in a context of {context}")
        max_tokens = min(request.max_tokens, context - length)
        if length + max_tokens > kv_tokens:
            needed = length + max_tokens
            raise RequestError(f"prompt and max_tokens need {needed} tokens, but kv_cache_bytes holds {kv_tokens}")
        job = Job(request, encoded.tokens, max_tokens, plan_for(request, self._prompter, encoded, max_tokens))
        self._jobs.add(job)
        return job

    def _encode(self, request: Request) -> EncodedPrompt:
        self._batch.check_open()
        encoded = self._prompter.encode(request)
        if not encoded.tokens:
            raise RequestError("prompt is empty: it has no character that this tokenizer knows")
        self._check_ids("prompt", encoded.tokens, self._config.vocab_size)
        return encoded

    def _encode_plainly(self, text: str) -> list[int]:
        """A text to continue, in which nothing is a control token."""
        tokenizer = self._prompter.tokenizer
        return tokenizer.encode_text("") + tokenizer.encode_chat(tokenizer.escaped(text))

    def _scorer(self, what: str, length: int) -> Scorer:
        self._batch.check_open()
        if length > self.context:
            raise RequestError(f"{what} come to {length} tokens; the context and kv_cache_bytes allow {self.context}")
        return Scorer(self._batch, self._thread, length)

    def _checked_ids(self, tokens: Sequence[int]) -> list[int]:
        ids = tokens.tolist() if isinstance(tokens, mx.array) else tokens
        if not isinstance(ids, list | tuple | range) or not ids or any(type(token) is not int for token in ids):
            raise RequestError(f"tokens must be a list of one or more token ids, not {tokens!r:.40}")
        self._check_ids("tokens", ids, self._config.vocab_size)
        return list(ids)

    def _check_own(self, job: Job, method: str) -> None:
        self._batch.check_open()
        if not isinstance(job, Job) or job not in self._jobs:
            raise RequestError(f"{method} needs a job that this engine's submit returned")

    @staticmethod
    def _check_ids(name: str, tokens: Iterable[int], size: int) -> None:
        if outside := [token for token in tokens if not 0 <= token < size]:
            raise RequestError(f"{name} has the token id {outside[0]}, outside this model's 0 to {size - 1}")


def _checked_texts(name: str, texts: Iterable[str]) -> list[str]:
    if isinstance(texts, Mapping):
        raise RequestError(
            f"{name} must be a list, as a dict's values would be ignored; put descriptions in the prompt"
        )
    listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else None
    if listed is None or not all(isinstance(text, str) for text in listed):
        raise RequestError(f"{name} must be a list of strings, not {texts!r:.40}")
    return listed
