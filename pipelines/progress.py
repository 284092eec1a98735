"""One line on a terminal that says what a long compile is doing. Elsewhere it is silent."""

import contextlib
import shutil
import sys
import threading
from collections.abc import Iterator

DELAY = 2.0  # seconds; a shorter compile shows nothing
INTERVAL = 0.25


class _Activities(threading.local):
    def __init__(self) -> None:
        self.stack: list[str] = []


_activities = _Activities()


@contextlib.contextmanager
def shown(activity: str) -> Iterator[None]:
    """Calls nest: the line names the innermost activity and times the outermost."""
    stack = _activities.stack
    with contextlib.nullcontext() if stack or not _is_terminal() else _ticking(stack):
        stack.append(activity)
        try:
            yield
        finally:
            stack.pop()


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # there is no standard error, or it is closed
        return False


@contextlib.contextmanager
def _ticking(stack: list[str]) -> Iterator[None]:
    from tqdm import tqdm

    is_done = threading.Event()

    def tick() -> None:
        columns, rows = shutil.get_terminal_size()  # tqdm hides on a terminal that states none
        form = {"bar_format": "remelt: {desc} [{elapsed}]", "ncols": columns - 1, "nrows": rows}
        with tqdm(**form, delay=DELAY, leave=False, mininterval=0, miniters=0) as line:
            while not is_done.wait(INTERVAL):
                line.set_description_str("".join(stack[-1:]), refresh=False)
                line.update(0)

    ticker = threading.Thread(target=tick, name="remelt progress", daemon=True)
    ticker.start()
    try:
        yield
    finally:
        is_done.set()
        ticker.join()
