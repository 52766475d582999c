"""One memory limit for everything that the constraints remember.

The automaton is built lazily by pure functions, so any result may be forgotten and computed again. All of their
tables draw on one allowance and are emptied together when it runs out. A hit costs one dictionary lookup.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

LIMIT_BYTES = 128 << 20
ENTRY_BYTES = 400  # a table entry, with its share of the terms that it keeps alive

Function = TypeVar("Function", bound=Callable[..., Any])


class Allowance:
    def __init__(self) -> None:
        self._spent = 0
        self._tables: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.Lock()

    def watch(self, table: Any) -> None:
        """Call `table.cache_clear()` whenever the allowance runs out."""
        with self._lock:
            self._tables.add(table)

    def spend(self, size: int) -> None:
        self._spent += size
        if self._spent > LIMIT_BYTES:
            with self._lock:
                self._spent, tables = 0, list(self._tables)
            for table in tables:
                table.cache_clear()


allowance = Allowance()


def memo(function: Function) -> Function:
    """Like `functools.cache`, within the allowance."""

    @functools.cache
    @functools.wraps(function)
    def cached(*arguments: Any) -> Any:
        allowance.spend(ENTRY_BYTES)
        return function(*arguments)

    allowance.watch(cached)
    return cast(Function, cached)
