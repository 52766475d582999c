"""Classes whose equal instances are one object, so that `is` compares whole expressions in no time."""

import threading
import weakref
from typing import Any

from minigen.core.memo import allowance

OBJECT_BYTES = 500


class Registry:
    """Every live instance, by hash. A key that held the fields would keep a recursive expression alive forever."""

    def __init__(self) -> None:
        self.by_hash: dict[int, tuple[weakref.ref[Any], ...]] = {}
        self.lock = threading.Lock()
        allowance.watch(self)

    def cache_clear(self) -> None:
        with self.lock:
            self.by_hash = {key: alike for key, alike in self.by_hash.items() if any(ref() for ref in alike)}


_registry = Registry()


class Interned(type):
    """A metaclass: calling the class twice with equal arguments gives the same object."""

    def __call__(cls, *fields: Any) -> Any:
        key = hash((cls, fields))
        while True:
            alike = _registry.by_hash.get(key, ())
            for reference in alike:
                known = reference()
                if type(known) is cls and known.fields == fields:
                    return known
            allowance.spend(OBJECT_BYTES + 8 * len(fields))
            made = type.__call__(cls, *fields)
            made.fields = fields
            with _registry.lock:
                if _registry.by_hash.get(key, ()) is alike:  # or another thread got in between, so look again
                    _registry.by_hash[key] = (*[ref for ref in alike if ref()], weakref.ref(made))
                    return made
