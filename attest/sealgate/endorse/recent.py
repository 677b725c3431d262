"""What is kept in memory only."""

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from datetime import datetime
from typing import Generic, TypeVar

_Value = TypeVar("_Value")

# Leaves time to verify an entry before it expires.
MARGIN_SECONDS = 60


class Recent(Generic[_Value]):
    """Keeps the most recently used entries, for `max_age` seconds and never past their signed validity."""

    def __init__(self, *, max_age: float, max_entries: int) -> None:
        self._max_age = max_age
        self._max_entries = max_entries
        self._entries: OrderedDict[Hashable, tuple[_Value, float, float]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            value, stored, expires = self._entries[key]
            if not stored <= time.time() < expires:
                del self._entries[key]
                return None
            self._entries.move_to_end(key)
            return value

    def put(self, key: Hashable, value: _Value, valid_until: datetime) -> None:
        now = time.time()
        expires = min(now + self._max_age, valid_until.timestamp() - MARGIN_SECONDS)
        with self._lock:
            self._entries[key] = (value, now, expires)
            self._entries.move_to_end(key)
            if len(self._entries) > self._max_entries:
                self._entries.popitem(last=False)
