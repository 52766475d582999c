"""Keeps one request's slow call from holding up the others.

A call first runs where it was made, for a slice of time. If that is not enough, it goes on in a thread that serves
as a coroutine: it runs only while `Calls.ready` waits for it. The work is pure, so how it is cut into slices decides
when a result comes and never what it is. Work reports itself to `meter`, and that is where it can be paused.
"""

import contextlib
import queue
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from minigen.automata.limits import Interruption, Recent, listening
from minigen.core.memo import meter

STEP_SECONDS = 0.03  # for the calls that run in place, and as much again for all that are unfinished
MIN_SLICE_SECONDS = 0.0005
REFILL_RATE = 4
RESULT_BYTES = 8 << 20

T = TypeVar("T")


class NotReady(Exception):
    """A call needs more time than one step may give it. Make the same call again once `ready` returns True."""


class Credit(threading.local):
    """The time that a thread may yet spend on calls. It grows back while the thread does anything else."""

    seconds = STEP_SECONDS
    since = 0.0


_credit = Credit()
_unfinished: "weakref.WeakSet[Task]" = weakref.WeakSet()


class Task:
    """A call in its own thread, which is given one turn at a time."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.outcome: tuple[Any, Exception | None] | None = None
        self._function = function
        self._turns: queue.SimpleQueue[tuple[float, queue.SimpleQueue[None]] | None] = queue.SimpleQueue()
        self._deadline = 0.0
        self._reply: queue.SimpleQueue[None] = queue.SimpleQueue()

    def start(self) -> None:
        threading.Thread(target=self._run, name="minigen-guide", daemon=True).start()
        _unfinished.add(self)

    def take_turn(self, seconds: float) -> None:
        reply: queue.SimpleQueue[None] = queue.SimpleQueue()  # a new one, as Ctrl-C may have left a reply unread
        self._turns.put((time.perf_counter() + seconds, reply))
        with contextlib.suppress(queue.Empty):
            reply.get(timeout=seconds + STEP_SECONDS)

    def stop(self) -> None:
        self._turns.put(None)
        _unfinished.discard(self)

    def _run(self) -> None:
        try:
            self._pause_if_due(0)
            self.outcome = listening(self._pause_if_due, self._function), None
        except Interruption:
            pass
        except Exception as error:
            self.outcome = None, error
        self._reply.put(None)

    def _pause_if_due(self, _: int) -> None:
        if time.perf_counter() > self._deadline:
            self._reply.put(None)
            turn = self._turns.get()
            if turn is None:
                raise Interruption
            self._deadline, self._reply = turn


class Calls:
    """The calls of one request. A slow call's result is kept, since its caller starts over after each wait."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, Task] = {}
        self._outcomes: Recent[tuple[Any, Exception | None]] | None = None
        self._deadline = 0.0

    def make(self, key: Hashable, function: Callable[[], T]) -> T:
        if self._outcomes and (outcome := self._outcomes.get(key)):
            result, error = outcome
            if error:
                raise error
            return result
        if self._tasks and key in self._tasks:
            raise NotReady
        try:
            return self._in_place(function)
        except (Interruption, RecursionError):  # a new thread also has an empty stack
            task = Task(function)
            task.start()
            self._tasks[key] = task
            raise NotReady from None

    def ready(self) -> bool:
        for key, task in list(self._tasks.items()):
            if not task.outcome:
                task.take_turn(max(STEP_SECONDS / (len(_unfinished) or 1), MIN_SLICE_SECONDS))
            if not task.outcome:
                return False
            result, _ = task.outcome
            self._outcomes = self._outcomes or Recent(RESULT_BYTES)
            self._outcomes.put(key, task.outcome, 1000 + (len(result) if isinstance(result, bytes) else 0))
            task.stop()
            self._tasks.pop(key, None)
        return True

    def close(self) -> None:
        for task in list(self._tasks.values()):
            task.stop()
        self._tasks, self._outcomes = {}, None

    def _in_place(self, function: Callable[[], T]) -> T:
        started = time.perf_counter()
        credit = min(_credit.seconds + REFILL_RATE * (started - _credit.since), STEP_SECONDS)
        self._deadline = started + max(credit, MIN_SLICE_SECONDS)
        try:
            return listening(self._stop_if_due, function)
        finally:
            _credit.since = now = time.perf_counter()
            _credit.seconds = max(credit - (now - started), 0)

    def _stop_if_due(self, _: int) -> None:
        if time.perf_counter() > self._deadline:
            meter.listener = None
            raise Interruption
