"""One memory limit for everything that the constraints remember.

The automaton is built lazily by pure functions, so any result may be forgotten and computed again. All of their
tables draw on one allowance and are emptied together when it runs out. A hit costs one dictionary lookup.
"""

import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

LIMIT_BYTES = 128 << 20
ENTRY_BYTES = 300  # a table entry, with its share of the terms that it keeps alive

Function = TypeVar("Function", bound=Callable[..., Any])


class Allowance:
    def __init__(self) -> None:
        self._spent = 0
        self._tables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def watch(self, table: Any) -> Any:
        """Call `table.clear()` whenever the allowance runs out."""
        with self._lock:
            self._tables[id(table)] = table
        return table

    def spend(self, size: int) -> None:
        self._spent += size
        if self._spent > LIMIT_BYTES:
            with self._lock:
                self._spent, tables = 0, list(self._tables.values())
            for table in tables:
                table.clear()


allowance = Allowance()


class Table(dict[Any, Any]):
    """A dictionary that computes what it lacks."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute = compute

    def __missing__(self, key: Any) -> Any:
        allowance.spend(ENTRY_BYTES)
        value = self[key] = self.compute(key)
        return value


def memo(function: Function) -> Function:
    """Like `functools.cache`, within the allowance.

    One or two arguments are looked up without making a tuple of them. Millions of such tuples would have Python's
    cycle collector take as long as the masks do.
    """
    count = function.__code__.co_argcount - inspect.ismethod(function)
    if count == 1:
        return cast(Function, allowance.watch(Table(function)).__getitem__)
    if count == 2:
        by_second = allowance.watch(Table(lambda second: Table(lambda first: function(first, second))))
        return cast(Function, lambda first, second: by_second[second][first])
    table = allowance.watch(Table(lambda arguments: function(*arguments)))
    return cast(Function, lambda *arguments: table[arguments])
