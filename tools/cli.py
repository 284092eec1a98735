"""The `remelt` command.

Each subcommand imports only what it needs, so that `doctor` runs where nothing else does.
"""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from ..frontend.torch_internals import versions
from . import doctor


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return int(options.run(options))
    except (OSError, ImportError) as error:
        return _fail(error)
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="remelt", description="A compiler for PyTorch on MLIR.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="train a small transformer, beside eager")
    demo.set_defaults(run=_demo)
    check = commands.add_parser("doctor", help="check this installation, and test the compiler")
    check.set_defaults(run=lambda _: doctor.main())
    inspect = commands.add_parser("inspect", help="verify a bundle and say what it holds")
    inspect.add_argument("path", metavar="BUNDLE")
    inspect.set_defaults(run=_inspect)
    cache = commands.add_parser("cache", help="manage the cache of compiled graphs")
    actions = cache.add_subparsers(required=True, metavar="ACTION")
    actions.add_parser("clear", help="remove every entry").set_defaults(run=_clear_cache)
    return parser


def _fail(error: Exception) -> int:
    print(f"remelt: error: {error}", file=sys.stderr)
    return 1


def _demo(options: argparse.Namespace) -> int:
    versions.require_torch()
    from . import demo

    demo.main()
    return 0


def _inspect(options: argparse.Namespace) -> int:
    from ..runtime import BundleError
    from . import inspect_bundle

    try:
        print(inspect_bundle.describe(options.path))
    except BundleError as error:
        return _fail(error)
    return 0


def _clear_cache(options: argparse.Namespace) -> int:
    from ..frontend.cache import folder as cache
    from ..runtime import files

    entries, size = cache.clear()
    noun = "entry" if entries == 1 else "entries"
    folder = files.printable(cache.folder())
    print(f"Removed {entries} {noun} ({size / 2**20:.1f} MiB) from {folder}")
    return 0
