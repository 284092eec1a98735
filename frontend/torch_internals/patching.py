"""Replaces one of torch's functions for the thread that traces, and for no other."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling

Function = Callable[..., Any]


@contextlib.contextmanager
def replaced(owner: Any, name: str, ours: Function) -> Iterator[None]:
    theirs = getattr(owner, name)
    thread: int | None = threading.get_ident()

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        # Under an export, torch has Dynamo read the bodies of control flow. It is to read torch's.
        is_ours = not is_dynamo_compiling() and threading.get_ident() == thread
        return (ours if is_ours else theirs)(*args, **kwargs)

    skip_code(stand_in.__code__)  # or Dynamo would compile it for the other threads
    # Dynamo cannot follow a module's own `__getattribute__`, but only looks for a plain function.
    installed = functools.partialmethod(stand_in) if name == "__getattribute__" else stand_in
    try:
        with mock.patch.object(owner, name, installed):
            yield
    finally:
        thread = None  # a module that has been imported meanwhile may keep the stand-in
