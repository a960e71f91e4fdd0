"""A thread-safe LRU cache that creates each entry once, even under concurrent look-ups."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class Cache(Generic[V]):
    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._entries: OrderedDict[Hashable, V] = OrderedDict()
        self._lock = threading.RLock()

    def get_value(self, key: Hashable) -> V | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            return None

    def set_value(self, key: Hashable, value: V) -> V:
        with self._lock:
            self._entries[key] = value
            if len(self._entries) > self._max_size:
                self._entries.popitem(last=False)
        return value

    def discard_value(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def get_or_create_value(self, key: Hashable, create_value: Callable[[], V]) -> V:
        if (value := self.get_value(key)) is not None:
            return value
        with self._lock:
            value = self.get_value(key)
            return self.set_value(key, create_value()) if value is None else value
