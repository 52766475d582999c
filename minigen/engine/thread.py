"""The one thread that runs an engine's model. Other threads hand it work, and wait for a reply.

It takes steps for as long as anyone is waiting for something, and runs the calls that have come in between two steps.
Python delivers Ctrl-C to the main thread alone, so a step is never interrupted. The queues are `SimpleQueue`s, which
a signal handler or the garbage collector may use at any moment, as they have no lock that could be left held.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

import mlx.core as mx

from minigen.core.errors import MinigenError

T = TypeVar("T")
Reply = SimpleQueue[tuple[Any, BaseException | None]]  # gets one entry: a value, or an exception

CLOSED = "the engine is closed; load the model again"
FORKED = "MLX's threads do not survive a fork after a model was loaded; use multiprocessing's 'spawn' start method"

_threads: weakref.WeakSet["EngineThread"] = weakref.WeakSet()
_exiting = threading.Event()
_first_process: list[int] = []  # the id of the one that loaded a model, which a forked child inherits
# MLX never frees a stream, which is a thread on the CPU and a command queue on Metal, so each engine hands its own on.
_unused_streams: dict[mx.DeviceType, list[mx.Stream]] = {mx.cpu: [], mx.gpu: []}


def is_forked() -> bool:
    return _first_process not in ([], [os.getpid()])


def take_stream() -> mx.Stream:
    """For loading a model and then running it. Unlike an ordinary stream, it may pass from one thread to another."""
    if is_forked():
        raise MinigenError(FORKED)
    _first_process[:] = [os.getpid()]
    try:
        return _unused_streams[mx.default_device().type].pop()
    except IndexError:
        return mx.new_thread_unsafe_stream(mx.default_device())


def hand_on(stream: mx.Stream) -> None:
    mx.synchronize(stream)  # work in flight holds its arrays
    _unused_streams[stream.device.type].append(stream)


@atexit.register
def _stop_all() -> None:
    """MLX aborts the process if a daemon thread is still inside it at exit."""
    _exiting.set()
    for thread in list(_threads):
        thread.stop()
        thread.join()


class EngineThread:
    def __init__(self, stream: mx.Stream, step: Callable[[], None]) -> None:
        self.stream, self._step, self._steps = stream, step, 0
        self._calls: SimpleQueue[tuple[Callable[[], Any], Reply]] = SimpleQueue()
        self._waiters: dict[Reply, Callable[[], bool]] = {}
        self._is_stopping = self._has_stopped = False
        self._thread = threading.Thread(target=self._run, name="minigen", daemon=True)
        _threads.add(self)
        self._thread.start()

    # For any thread. The engine's own gets here from a callback, and then does the work at once.

    def call(self, function: Callable[[], T]) -> T:
        """Run a function between two steps. Its exception is raised here, with its traceback."""
        if threading.current_thread() is self._thread:
            return function()
        return self._receive(self.call_soon(function))

    def call_soon(self, function: Callable[[], object]) -> Reply:
        reply = Reply()
        self._calls.put((function, reply))
        return reply

    def step_until(self, is_done: Callable[[], bool]) -> None:
        """`is_done` is asked on the engine's thread, after each step."""
        while threading.current_thread() is self._thread and not is_done():
            self._take_step()
        if not is_done():
            reply = Reply()
            try:
                self.keep_stepping(is_done, reply)
                self._receive(reply)
            except MinigenError:
                if not is_done():  # closing ends every job, which is an answer too
                    raise
            finally:
                self._waiters.pop(reply, None)

    def keep_stepping(self, is_done: Callable[[], bool], reply: Reply) -> None:
        self._waiters[reply] = is_done
        self.call_soon(lambda: None)  # wakes the thread

    def step_once(self) -> None:
        """Callers that ask at the same time share a step."""
        before = self._steps
        self.step_until(lambda: self._steps > before)

    def stop(self, last_call: Callable[[], object] = lambda: None) -> None:
        """This only leaves word. The thread ends after the step that it is in."""

        def finish() -> None:
            self._is_stopping = True
            last_call()

        self.call_soon(finish)

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _receive(self, reply: Reply) -> Any:
        if is_forked():
            raise MinigenError(FORKED)
        if self._has_stopped:  # checked after the work was handed over, so that the thread cannot miss it
            self._refuse(reply)
        value, error = reply.get()
        if error:
            raise error
        return value

    def _refuse(self, reply: Reply) -> None:
        """At exit, a daemon thread is left waiting. An error would only make it print a traceback."""
        if not (_exiting.is_set() and threading.current_thread().daemon):
            reply.put((None, MinigenError(CLOSED)))

    # On the engine's thread

    def _run(self) -> None:
        mx.set_default_stream(self.stream)  # or MLX would make one more for this thread
        while not self._is_stopping:
            self._turn()
        self._has_stopped = True
        while not self._calls.empty():
            self._refuse(self._calls.get()[1])
        for reply in list(self._waiters):
            self._refuse(reply)
        hand_on(self.stream)
        mx.clear_streams()

    def _turn(self) -> None:
        """The calls that are there now, and then a step. With nobody waiting for a step, it sleeps until a call."""
        least = 0 if self._waiters else 1
        for _ in range(max(self._calls.qsize(), least)):
            function, reply = self._calls.get()
            reply.put(self._outcome(function))
        self._answer_waiters(None)
        if self._waiters and not self._is_stopping:
            self._answer_waiters(self._outcome(self._take_step)[1])

    def _answer_waiters(self, error: BaseException | None) -> None:
        for reply, is_done in list(self._waiters.items()):
            if error or is_done():
                self._waiters.pop(reply, None)
                reply.put((None, error))

    def _take_step(self) -> None:
        self._step()
        self._steps += 1

    def _outcome(self, function: Callable[[], T]) -> tuple[T | None, BaseException | None]:
        try:
            with mx.stream(self.stream):  # the default device belongs to the process, and the app may have changed it
                return function(), None
        except BaseException as error:
            return None, error
