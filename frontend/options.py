"""The options of `torch.compile(..., options=...)`, and the environment's."""

import contextlib
import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from ..codegen import targets
from ..dialects.target import Target
from ..runtime.launchers import native
from ..transforms.budget import Budget


@dataclass(frozen=True)
class Options:
    memory_budget: float | int | str | None = None
    target: str | None = None
    index_width: int | None = None
    winograd: bool = True
    bucket_collectives: bool = False
    overlap_collectives: bool = True
    check: bool = False
    dump: str | os.PathLike[str] | None = None
    _is_explained: bool = False  # `explain` wants every detail
    _uses_cuda_graphs: bool = False  # as `mode` asks
    _reserved: int = 0  # as `Budget` has them, for a graph of Dynamo's
    _share: float | None = None

    @property
    def is_cacheable(self) -> bool:
        """The other options need the passes to run."""
        return not (self.check or self.dump or self._is_explained)

    @staticmethod
    def parse(given: Mapping[str, Any] | None, also: Sequence[str] = ()) -> "Options":
        """`also` are options that the caller has taken out, which a misspelling may mean."""
        known = [field.name for field in fields(Options) if not field.name.startswith("_")]
        if not isinstance(given, Mapping | None):
            raise TypeError(f"the options are a {type(given).__name__}, not a dict")
        for name in (given or {}).keys() - set(known):
            nearest = difflib.get_close_matches(str(name), [*known, *also], 1, 0)[0]
            raise ValueError(f"unknown option {name!r}; did you mean {nearest!r}?")
        target, dump = os.environ.get("REMELT_TARGET"), os.environ.get("REMELT_DUMP")
        defaults: dict[str, Any] = {"target": target or None, "dump": dump or None}
        options = Options(**(defaults | dict(given or {})))
        for name in (field.name for field in fields(Options) if field.type is bool):
            if not isinstance(getattr(options, name), bool):
                raise ValueError(f"{name} is {getattr(options, name)!r}, not True or False")
        if not isinstance(options.dump, str | os.PathLike | None):
            raise ValueError(f"dump is {options.dump!r}, not the path of a folder")
        if type(options.index_width) is float or options.index_width not in (None, 32, 64):
            raise ValueError(f"index_width is {options.index_width!r}, not 32 or 64")
        if options.memory_budget is not None:
            Budget.parse(options.memory_budget)
        if options.target is not None:
            targets.resolve(options.target)
        return options

    def target_for(self, device: torch.device) -> Target:
        """The target follows the tensors' device. One that is asked for must run there."""
        if device.type not in ("cpu", "cuda"):
            raise NotImplementedError(f"cannot compile for tensors on '{device}'")
        if self.target is None and device.type == "cuda":
            major, minor = torch.cuda.get_device_capability(device)
            try:
                return targets.resolve(f"cuda:sm_{major}{minor}")
            except ValueError:
                raise NotImplementedError(f"sm_{major}{minor} is too old a GPU") from None
        text = self.target or "cpu"
        if text.startswith("cuda") != (device.type == "cuda"):
            hint = "; 'emulate:sm_90' runs GPU code on them" if device.type == "cpu" else ""
            raise ValueError(f"target {text!r} cannot run on tensors on '{device}'{hint}")
        target = targets.resolve(text)
        if not target.is_gpu:
            machine, features = targets.architecture(target), targets.features(target)
            if problem := native.mismatch(text, machine, features):
                raise ValueError(
                    f"the code that is asked for {problem}: leave the target out, or use "
                    "remelt.export to compile for another machine"
                )
        return target

    def new_dump_folder(self) -> Path | None:
        """A subfolder for one graph, which no other graph or process has."""
        if not self.dump:
            return None
        root = Path(self.dump)
        if root.exists() and not root.is_dir():
            raise NotADirectoryError(f"cannot dump into '{root}', which is not a folder")
        root.mkdir(parents=True, exist_ok=True)
        number = len(list(root.glob("graph*")))
        while True:
            with contextlib.suppress(FileExistsError):
                (root / f"graph{number}").mkdir()
                return root / f"graph{number}"
            number += 1
