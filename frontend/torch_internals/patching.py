"""Replaces one of torch's functions for the thread that traces, and for no other."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo.eval_frame import skip_code

Function = Callable[..., Any]


def for_this_thread(ours: Function, theirs: Function) -> Function:
    thread, current = threading.get_ident(), threading.get_ident

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return (ours if current() == thread else theirs)(*args, **kwargs)

    skip_code(stand_in.__code__)  # or Dynamo would compile it for the other threads
    return stand_in


@contextlib.contextmanager
def replaced(owner: Any, name: str, ours: Function) -> Iterator[None]:
    original, is_active = getattr(owner, name), True

    # A module that is imported meanwhile may keep the stand-in.
    def while_active(*args: Any, **kwargs: Any) -> Any:
        return (ours if is_active else original)(*args, **kwargs)

    try:
        with mock.patch.object(owner, name, for_this_thread(while_active, original)):
            yield
    finally:
        is_active = False
