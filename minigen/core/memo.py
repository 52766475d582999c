"""Remembering results, within one limit on memory.

The automaton is built by pure functions, so any result may be forgotten and computed again. All of their tables
draw on one allowance, and are emptied together when it runs out.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

LIMIT_BYTES = 64 << 20
ENTRY_BYTES = 150

Function = TypeVar("Function", bound=Callable[..., Any])


class Meter(threading.local):
    """A layer above may listen to the work that a thread does, in order to limit it or to pause it."""

    listener: Callable[[int], None] | None = None

    def work(self, amount: int) -> None:
        if self.listener:
            self.listener(amount)


class Allowance:
    def __init__(self) -> None:
        self._spent = 0
        self._tables: dict[int, weakref.ref[Any]] = {}

    def watch(self, table: Any) -> None:
        """Call `table.cache_clear()` whenever the allowance runs out."""
        self._tables[id(table)] = weakref.ref(table)

    def spend(self, size: int) -> None:
        meter.work(size)
        self._spent += size
        if self._spent > LIMIT_BYTES:
            self._spent = 0
            for reference in reversed(list(self._tables.values())):
                if table := reference():
                    table.cache_clear()


meter = Meter()
allowance = Allowance()


def memo(function: Function) -> Function:
    """Like `functools.cache`, within the allowance."""

    @functools.cache
    def remembered(*arguments: Any) -> Any:
        allowance.spend(ENTRY_BYTES)
        return function(*arguments)

    allowance.watch(remembered)
    return cast(Function, remembered)
