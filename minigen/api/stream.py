"""An answer in pieces, for `for` and for `async for`."""

import asyncio
import contextlib
from collections import deque
from typing import Any, Generic, Self

from minigen.api.runner import Runner
from minigen.constraint import JsonSchema
from minigen.core.errors import MinigenError
from minigen.engine.job import Job, describe
from minigen.engine.request import Result, T
from minigen.policies.cursor import partial_value


class Stream(Generic[T]):
    """The pieces of an answer. They join to `result.text`. Closing or dropping the stream cancels the request."""

    def __init__(self, engine: Runner, job: Job) -> None:
        self._engine, self._job = engine, job
        self._pieces: list[str] = []  # those handed out
        self._unread: deque[str] = deque()
        self._updates_read = 0

    @property
    def result(self) -> Result[T] | None:
        return self._job.result

    @property
    def partial(self) -> Any:
        """Under a schema, the JSON value of the pieces so far, in plain types. None until there is one."""
        return partial_value("".join(self._pieces)) if isinstance(self._job.request.constraint, JsonSchema) else None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while not self._has_news():
            self._engine._thread.step_until(lambda: self._job.has_ended or bool(self._job.read(self._updates_read)))
        if piece := self._take():
            return piece
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(changed.set)

        self._engine._follow(self._job, notify)
        try:
            while not self._has_news():
                await changed.wait()
                changed.clear()
        except asyncio.CancelledError:
            self._engine._batch.cancel(self._job)
            raise
        if piece := self._take():
            return piece
        raise StopAsyncIteration

    def _has_news(self) -> bool:
        """Whether there is more text, or the answer has ended."""
        has_ended = self._job.has_ended  # first, as another thread may add the last updates meanwhile
        updates = self._job.read(self._updates_read)
        self._updates_read += len(updates)
        self._unread += [update.text for update in updates if update.text]
        return has_ended or bool(self._unread)

    def _take(self) -> str | None:
        job = self._job
        if self._unread:
            self._pieces.append(self._unread.popleft())
            return self._pieces[-1]
        if isinstance(job.error, MinigenError):  # a validator's objection comes as a result, with its text
            raise job.error
        if job.error:
            raise MinigenError(describe(job.error)) from job.error
        return None

    def close(self) -> None:
        self._engine._cancel(self._job)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def aclose(self) -> None:
        self._engine._batch.cancel(self._job)
        await asyncio.to_thread(self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        self._engine._batch.cancel(self._job)
