"""The error that a pass raises about its input."""

from torch_mlir import ir


class Diagnostic(Exception):
    """Input that a pass cannot accept. The pass manager reports it at `loc`."""

    def __init__(self, message: str, loc: ir.Location | None = None) -> None:
        super().__init__(message)
        self.message, self.loc = message, loc


class OptionError(Diagnostic):
    """The program is valid, but an option asks what cannot be done, such as too small a budget."""
