"""The disk cache's folder: bytes by key, private to the user, and bounded in size.

An entry holds native code, so only files that nobody else can have written are read. Processes
share the folder without locks: an entry appears by a rename, and any may vanish at any time.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import stat
import tempfile
from pathlib import Path

from ...runtime import files

LIMIT = 2**30  # bytes
_OURS = re.compile(r"[0-9a-f]{64}\.(entry|\w+\.partial)")
_CHECKSUM_BYTES = 32

log = logging.getLogger("remelt")


def folder() -> Path:
    if chosen := os.environ.get("REMELT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "remelt")


def read(key: str) -> bytes | None:
    """What was written under `key`, unless it is missing, damaged or not to be trusted."""
    try:
        descriptor = os.open(_path(key), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    data = None
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        status = os.fstat(descriptor)
        if _is_private(status) and status.st_size <= LIMIT:
            whole = os.read(descriptor, status.st_size)
            checksum, rest = whole[:_CHECKSUM_BYTES], whole[_CHECKSUM_BYTES:]
            data = rest if checksum == _checksum(key, rest) else None
            os.utime(descriptor)  # it is now the last to be evicted
    return data


def write(key: str, data: bytes) -> None:
    """Keep `data` if the disk allows, and evict the entries that were used longest ago."""
    path = _path(key)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", f"{path.stem}.", path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([_checksum(key, data), data])
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
        _shrink(LIMIT)
    except OSError as error:
        _warn_once(path.parent, error.strerror)


def clear() -> tuple[int, int]:
    """Remove every entry, and nothing else in the folder. Returns their number and their bytes."""
    try:
        return _shrink(-1)
    except FileNotFoundError:
        return 0, 0


def _path(key: str) -> Path:
    name = hashlib.sha256(f"{os.geteuid()} {key}".encode()).hexdigest()
    return folder() / f"{name}.entry"


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _is_private(status: os.stat_result) -> bool:
    is_own = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
    return is_own and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _shrink(limit: int) -> tuple[int, int]:
    entries = []
    for path in folder().iterdir():
        with contextlib.suppress(FileNotFoundError):
            if _OURS.fullmatch(path.name):
                status = path.lstat()
                if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid():
                    entries.append((status.st_mtime_ns, status.st_size, path))
    total, count, freed = sum(size for _, size, _ in entries), 0, 0
    for _, size, path in sorted(entries):
        if total - freed <= limit:
            break
        path.unlink(missing_ok=True)
        count, freed = count + 1, freed + size
    return count, freed


@functools.cache
def _warn_once(where: Path, reason: str | None) -> None:
    log.warning("remelt: cannot write to the cache in '%s': %s", files.printable(where), reason)
