"""Loads a user's file of passes, as `--load-pass-plugin` asks."""

import importlib.util
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path


def load(name: str) -> None:
    """Run the file as a module, once. It can import its neighbours. Raises ValueError."""
    path = Path(name).resolve()
    if not path.is_file():
        raise ValueError(f"cannot load the plugin '{name}': there is no such file")
    module_name = f"remelt plugin {path}"
    if module_name in sys.modules:
        return
    loader = SourceFileLoader(module_name, str(path))
    spec = importlib.util.spec_from_loader(module_name, loader)
    assert spec is not None
    # Dataclasses look their module up, to resolve annotations.
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[module_name]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{name}:{lines[-1]}" if lines else name
        problem = f"{type(error).__name__}: {error}"
        raise ValueError(f"cannot load the plugin '{place}': {problem}") from error
