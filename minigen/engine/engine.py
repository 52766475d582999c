"""The public engine. It has no thread of its own: whichever caller is waiting runs the next step, for everyone."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import mlx.core as mx

from minigen import device
from minigen.engine.answer import Answer
from minigen.engine.batch import Batch
from minigen.engine.job import Job, describe
from minigen.engine.request import Prompt, Request, Result, check_number
from minigen.errors import MinigenError, ModelError, RequestError
from minigen.model.config import read_config
from minigen.model.llama import Llama
from minigen.model.weights import DTYPES, Checkpoint
from minigen.models import hub
from minigen.text.tokenizer import Tokenizer


def load(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: str | None = None,
    max_batch: int = 16,
    drafting: bool = True,
    prefix_cache_bytes: int | None = None,
    kv_cache_bytes: int | None = None,
) -> "Engine":
    """Load a model from a Hub id or a folder. docs/python.md describes each option."""
    if dtype is not None and not (isinstance(dtype, str) and dtype in DTYPES):
        raise ModelError(f"dtype must be one of the strings {', '.join(DTYPES)}, not {dtype!r}")
    if not isinstance(drafting, bool):
        raise RequestError(f"drafting must be true or false, not {drafting!r:.40}")
    check_number("max_batch", max_batch, int, 1, 2**63)
    check_number("prefix_cache_bytes", prefix_cache_bytes or 0, float, 0, 2**63)
    check_number("kv_cache_bytes", 1 if kv_cache_bytes is None else kv_cache_bytes, float, 1, 2**63)

    # The config comes first, so that an unsupported model is refused before its weights are downloaded.
    folder = hub.locate(model, revision, check=lambda folder: read_config(folder / "config.json"))
    config = read_config(folder / "config.json")
    tokenizer = Tokenizer(folder, config.vocab_size, config.context)
    device.tune_memory()
    llama = Llama(config, Checkpoint(folder, config.quantization, dtype or device.default_dtype()))

    spare = max(device.memory_bytes() - llama.weight_bytes, device.memory_bytes() // 8)
    kv_bytes = spare // 2 if kv_cache_bytes is None else int(kv_cache_bytes)
    prefix_bytes = min(spare // 4, 4 << 30) if prefix_cache_bytes is None else int(prefix_cache_bytes)
    return Engine(Batch(llama, len(tokenizer.vocabulary), max_batch, kv_bytes, prefix_bytes), tokenizer, drafting)


class Engine:
    """A loaded model and its batch. Get one from `load`. Every method may be called from any thread."""

    def __init__(self, batch: Batch, tokenizer: Tokenizer, drafting: bool) -> None:
        self.vocabulary = tokenizer.vocabulary
        self._batch, self._tokenizer, self._drafting = batch, tokenizer, drafting
        # An ordinary stream belongs to one thread. This one is shared, and `_turn` keeps it to one at a time.
        self._stream = mx.new_thread_unsafe_stream(mx.default_device())
        self._turn = threading.RLock()
        self._turn_over = threading.Condition()
        self._exiting = threading.Event()
        weakref.finalize(self, _stop_stepping, self._exiting, self._turn)

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Answer one prompt. The options are those of `Request`."""
        with self.stream(prompt, **options) as stream:
            for _ in stream:
                pass
        assert stream.result
        return stream.result

    def stream(self, prompt: Prompt, **options: Any) -> "Stream":
        """Like `generate`, but yields the text in pieces as it is written."""
        return Stream(self, self.submit(Request(prompt, **options)))

    def generate_batch(self, requests: Iterable[Request]) -> list[Result]:
        """Run requests together. One that fails gets an "error" result, and the rest still finish."""
        entries: list[Job | Result] = []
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
                    entry.cancelled = True  # has no effect on one that has ended

    def submit(self, request: Request) -> Job:
        """Check a request and queue it. It moves on as `step` is called, until `job.result` is set."""
        return self._submit(request, tools=None)

    def step(self) -> None:
        """Run one step for all requests."""
        self._take_turns(self._batch.step)

    def cancel(self, job: Job) -> None:
        """End a request now. Its result keeps the text so far."""
        if not isinstance(job, Job) or job.answer.vocabulary is not self.vocabulary:
            raise RequestError("cancel needs a job that this engine's submit returned")
        job.cancelled = True
        self._take_turns(self._batch.retire, until=lambda: job.result is not None)

    def _submit(self, request: Request, tools: list[Any] | None) -> Job:
        if not isinstance(request, Request):
            raise RequestError(f"expected a minigen.Request, not {type(request).__name__}")
        prompt, is_chat = self._encode(request, tools)
        answer = Answer(request, self.vocabulary, self._check_size(request, prompt), starts_text=is_chat)
        job = Job(prompt, answer, self._drafting)
        self._batch.waiting.append(job)
        return job

    def _check_size(self, request: Request, prompt: list[int]) -> int:
        """Refuse what this model cannot hold, and return how many tokens the answer may have."""
        config = self._batch.model.config
        if not prompt:
            raise RequestError("prompt is empty: it has no character that this tokenizer knows")
        if len(prompt) >= config.context:
            raise RequestError(
                f"prompt has {len(prompt)} tokens, which leaves no room in a context of {config.context}"
            )
        limits = {"prompt": (prompt, config.vocab_size), "logit_bias": (request.logit_bias, len(self.vocabulary))}
        for name, (tokens, size) in limits.items():
            if outside := [token for token in tokens or () if not 0 <= token < size]:
                raise RequestError(f"{name} has the token id {outside[0]}, outside this model's 0 to {size - 1}")
        max_tokens = min(request.max_tokens, config.context - len(prompt))
        if len(prompt) + max_tokens > self._batch.kv_tokens:
            raise RequestError(
                f"prompt and max_tokens need {(len(prompt) + max_tokens) * self._batch.model.kv_bytes_per_token} bytes"
                f" for {len(prompt) + max_tokens} tokens, but kv_cache_bytes has room for {self._batch.kv_tokens}"
            )
        return max_tokens

    def _encode(self, request: Request, tools: list[Any] | None) -> tuple[list[int], bool]:
        prompt: Any = request.prompt
        if isinstance(prompt[0], int):
            return list(prompt), False
        if isinstance(prompt, str):
            if request.raw or not self._tokenizer.chat.exists:
                return self._tokenizer.encode_text(prompt), False
            prompt = [{"role": "user", "content": prompt}]
        return self._tokenizer.encode_chat(prompt, tools), True

    def _wait_for(self, job: Job) -> Result:
        self._step_until(lambda: job.result is not None)
        assert job.result
        return job.result

    def _step_until(self, done: Callable[[], bool]) -> None:
        self._take_turns(self._batch.step, until=done)

    def _take_turns(self, action: Callable[[], None], until: Callable[[], bool] | None = None) -> None:
        """Run `action` once, or repeatedly `until` a condition holds, which another thread's turn may bring about."""
        while not (until and until()):
            try:
                with self._turn_over:
                    parked = self._exiting.is_set() and threading.current_thread().daemon
                    if parked or not self._turn.acquire(False):
                        self._turn_over.wait(0.05)
                        continue
                with mx.stream(self._stream):
                    action()
            finally:
                with contextlib.suppress(RuntimeError):  # not held; asking first would leave a gap for Ctrl-C
                    self._turn.release()
                    with self._turn_over:
                        self._turn_over.notify_all()
            if until is None:
                return


def _stop_stepping(exiting: threading.Event, turn: Any) -> None:
    """At exit, wait for the step in progress. MLX aborts the process if a daemon thread is still inside it."""
    exiting.set()
    with turn:
        pass


class Stream:
    """The pieces of an answer. They join to `result.text`. Closing or dropping the stream cancels the request."""

    def __init__(self, engine: Engine, job: Job) -> None:
        self._engine, self._job = engine, job
        self._read = 0

    @property
    def result(self) -> Result | None:
        return self._job.result

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        job, pieces = self._job, self._job.answer.output.pieces
        self._engine._step_until(lambda: job.result is not None or len(pieces) > self._read)
        if len(pieces) > self._read:
            self._read += 1
            return pieces[self._read - 1]
        if job.failure and not job.answer.finish_reason:  # a validator's objection comes as a result, with its text
            raise job.failure if isinstance(job.failure, MinigenError) else MinigenError(describe(job.failure))
        raise StopIteration

    def close(self) -> None:
        self._engine.cancel(self._job)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._job.cancelled = True  # only a flag: the collector may run this in the middle of a step
