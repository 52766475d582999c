"""Gathers for the DFA's table. They run on the CPU whatever device the model is on, and any thread may ask for them.

Each operation here stays on one stream. `mx.flatten` and `bytes` of an array do not: they give the calling thread a
stream of its own, whose native thread then outlives it.
"""

import atexit
import os
import threading

import mlx.core as mx


class SharedStream:
    """A stream of MLX's is a queue of work. Threads may share one if they take turns."""

    def __init__(self) -> None:
        self.stream, self.turn = mx.new_thread_unsafe_stream(mx.cpu), threading.RLock()


cpu = SharedStream()
os.register_at_fork(after_in_child=lambda: SharedStream.__init__(cpu))  # a child lacks the thread behind the stream
atexit.register(lambda: cpu.turn.acquire())  # MLX aborts the process if a daemon thread is inside it at exit


def gather(values: mx.array, rows: mx.array, columns: mx.array | None = None) -> mx.array:
    """`values[rows]` or `values[rows, columns]`. On the CPU, this way of writing it is ten times as fast."""
    if columns is not None:
        row_starts = mx.multiply(rows, mx.array(values.shape[1]), stream=cpu.stream)
        values, rows = values.reshape(-1, stream=cpu.stream), mx.add(row_starts, columns, stream=cpu.stream)
    return mx.take_along_axis(values, rows, axis=0, stream=cpu.stream)


def as_bytes(*results: mx.array) -> list[bytes]:
    """Wait for the work that `gather` has begun."""
    with cpu.turn:
        mx.eval(results)
        return [bytes(view(result)) for result in results]


def view(values: mx.array) -> memoryview:
    """For reading single numbers, at no cost."""
    with cpu.turn:
        return memoryview(values)  # type: ignore[arg-type]
