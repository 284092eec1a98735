"""A forked child has only the thread that forked, so no other may hold a lock that it needs."""

import os
import threading
from contextlib import AbstractContextManager
from typing import Any

_locks: list[AbstractContextManager[Any]] = []
_held: list[AbstractContextManager[Any]] = []


class RenewedLock:
    """A re-entrant lock that a child replaces, for work that a fork need not wait for."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.current = threading.RLock()


def wait_for(lock: AbstractContextManager[Any], *, is_outermost: bool = False) -> None:
    """Have every fork hold this re-entrant lock. An outermost one is taken before the others."""
    _locks.insert(0 if is_outermost else len(_locks), lock)


def _acquire() -> None:
    locks = list(_locks)
    for lock in locks:
        lock.__enter__()
    _held.extend(locks)


def _release() -> None:
    locks = _held[::-1]
    _held.clear()
    for lock in locks:
        lock.__exit__(None, None, None)


os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
