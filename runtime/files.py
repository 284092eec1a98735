"""Writes a file whole or not at all, and spells its path."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

FilePath = str | os.PathLike[str]


def write(path: FilePath, chunks: Iterable[bytes | bytearray | memoryview]) -> None:
    """Whatever happens, `path` holds either its old contents or all of `chunks`.

    A file that is replaced keeps its permissions.
    """
    final = destination(path)
    partial = final.with_name(f".remelt-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if final.exists():
                shutil.copymode(final, partial)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(final)
    except OSError as error:
        if error.errno:  # it would name the partial file, or none
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def printable(path: FilePath) -> str:
    """With escapes for the bytes that are not UTF-8, which neither MLIR nor a stream takes."""
    return os.fsencode(path).decode(errors="backslashreplace")


def destination(path: FilePath) -> Path:
    """The file that `write` would replace."""
    final = Path(os.fsdecode(path)).resolve()
    if not final.parent.is_dir():
        raise FileNotFoundError(f"cannot write '{path}': there is no folder '{final.parent}'")
    if final.exists() and not final.is_file():
        raise FileExistsError(f"cannot write '{path}': it exists and is not a regular file")
    return final
