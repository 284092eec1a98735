"""A crash of the compiler names its stage, and leaves a file that reproduces it."""

import shlex
import tempfile
from pathlib import Path


class InternalError(RuntimeError):
    """`__cause__` is what went wrong. `path` is None if the file could not be written."""

    def __init__(self, problem: str, evidence: str, suffix: str, folder: Path | None) -> None:
        self.path: Path | None = None
        try:
            self.path = _save(evidence, suffix, folder)
            where = shlex.quote(str(self.path))
            advice = f"The graph is in {where}"
            if suffix == ".mlir":
                advice = f"To replay it: remelt-opt --run-reproducer {where}"
        except OSError as error:
            advice = f"A reproducer could not be written: {error}"
        super().__init__(f"{problem}\nThis is a fault in the compiler. {advice}")


def _save(text: str, suffix: str, folder: Path | None) -> Path:
    descriptor, name = tempfile.mkstemp(suffix, "remelt-reproducer-", folder)
    try:
        with open(descriptor, "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError:
        Path(name).unlink()
        raise
    return Path(name)
