"""Replays a plan from CUDA graphs, which spares the host its launches.

The first call with some sizes runs as ever. The second is *recorded*, and later ones replay that.
A recording has its addresses built in:

    an argument that has stayed where it was, as a weight does, is read and written there
    one that has moved is copied into the recording's memory, and back if the plan overwrites it
    a result is copied out, so no later call overwrites it
    a tensor that is saved for the backward is lent, and the recording rests until it is let go;
    the backward has a recording for each of the forward's, and reads those tensors where they are
"""

import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import overlap, snapshots, torch_internals
from ..launchers.driver import cuda_driver
from ..torch_internals import reinterpret, storage_identity
from . import expressions
from .plan import Data, Function

Lenders = weakref.WeakValueDictionary[int, "_Recording"]  # by the storages that they lend

log = logging.getLogger("remelt")

_MOST_SIZES = 16  # for which a plan is recorded; each recording holds a step's memory
_MOST_RECORDINGS = 4  # for each of them, while earlier ones wait for their backward
# These only start work on the device, or compute on sizes, for which a plan is recorded anew.
_REPLAYABLE = (
    *("aten.", "operator.", "math.", "builtins.", "torch.", "remelt.check_", "remelt.scalar"),
    *("remelt.copy", "remelt.snapshot", "remelt.reserve_philox", "remelt.as_"),
)


def replaying(
    functions: Mapping[str, Function],
    plans: Mapping[str, Data],
    device: torch.device,
    results: int | None,
) -> dict[str, Function]:
    """The forward's outputs from position `results` on are for the backward."""
    found, lenders = dict(functions), Lenders()
    for name in ("forward", "backward") if is_capable(device) else ():
        if name in plans and (reason := _obstacle(plans[name])):
            log.warning("remelt: a %s runs without a CUDA graph, since %s", name, reason)
        elif name in plans:
            lent = results if name == "forward" else None
            found[name] = _Replayer(functions[name], plans[name], device, lent, lenders)
    return found


def _obstacle(plan: Data) -> str | None:
    """A replay repeats nothing that the host does."""
    if "budget" in plan:
        return "it has a memory budget"
    calls = [step for step in plan["steps"] if step["op"] == "call"]
    for step in calls:
        if not _is_replayable(step):
            return f"it calls '{step['target']}'"
    used = {number for step in calls for number in step["operands"]}
    given = [x for x in plan["inputs"] if x["id"] in used]
    fallbacks = (x for x in calls if x["target"].startswith("aten.") and not x["is_library"])
    made = [x for step in fallbacks for x in step["outs"]]
    made += (step["out"] for step in plan["steps"] if step["op"] == "global")
    if any("device" in x for x in (*given, *made)):
        return "it has a tensor on another device"
    if any("dtype" not in x for x in made):
        return "it reads a number from a tensor"
    known = _symbols(plan["inputs"])
    return "a size depends on data" if _symbols(made) - known else None


def _symbols(values: list[Data]) -> set[str]:
    sizes = (
        n for x in values for n in (x.get("size", 0), *x.get("shape", ()), *x.get("strides", ()))
    )
    return {name for size in sizes for name in expressions.symbols(size)}


def _is_replayable(call: Data) -> bool:
    """A failed capture may leave torch's generator unusable, so none is tried that has to fail."""
    target = call["target"]
    if target == "remelt.scaled_dot_product_attention.default":
        return not call["args"][-1]  # or it keeps a graph of autograd's
    if "efficient_attention" in target:  # whose seed is on the host, unless it is being captured
        return all(x == {"float": "0.0"} for x in call["args"] if type(x) is dict and "float" in x)
    return target.startswith(_REPLAYABLE) and "linalg" not in target  # which checks on the host


def is_capable(device: torch.device) -> bool:
    return device.type == "cuda"


def stream_of(device: torch.device) -> Hashable:
    """None while the caller is capturing a graph of its own."""
    is_capturing = torch.cuda.is_current_stream_capturing()
    return None if is_capturing else torch.cuda.current_stream(device).stream_id


def capture(device: torch.device, run: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
    """What `run` gives, though nothing has been computed yet, and what computes it.

    cuBLAS has a workspace for each stream, which goes with the first graph that is captured there.
    So no stream of torch's pool will do.
    """
    stream = torch.cuda.ExternalStream(cuda_driver(device.index).new_stream(), device)  # type: ignore[no-untyped-call]
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        torch.cuda.stream(stream),  # or a failed capture would leave that one current
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        outputs = run()
    return outputs, graph.replay


@dataclass
class _History:
    """Of the calls with some sizes."""

    addresses: dict[int, int]  # of the arguments that have not moved yet, by their positions
    recordings: list["_Recording"] = field(default_factory=list)


class _Replayer:
    def __init__(
        self, run: Function, plan: Data, device: torch.device, lent: int | None, lenders: Lenders
    ) -> None:
        self.run, self.device, self.name, self.lenders = run, device, plan["name"], lenders
        self.first_lent = len(plan["outputs"]) if lent is None else lent
        self.overwritten: list[int] = plan["overwritten"]
        self.versioned = [i for i in self.overwritten if i not in plan.get("unversioned", ())]
        self.histories: dict[Hashable, _History] = {}
        self.lock, self.has_failed = threading.Lock(), False

    def __call__(self, arguments: list[Any]) -> list[Any]:
        stream = None if self.has_failed else stream_of(self.device)
        is_plain = stream is not None and not torch_internals.dispatch_mode_count()
        if is_plain and self.lock.acquire(blocking=False):
            try:
                if recording := self._recording_for(stream, arguments):
                    torch.autograd.graph.increment_version([arguments[i] for i in self.versioned])
                    return recording.replay(arguments)
            finally:
                self.lock.release()
        return self.run(arguments)

    def _recording_for(self, stream: Hashable, arguments: list[Any]) -> "_Recording | None":
        key = stream, *map(_description, arguments)
        if _UNFIT in key:
            return None
        for i in self.overwritten:  # a snapshot that shares its memory must stop doing so
            arguments[i].data_ptr()
        if (history := self.histories.get(key)) is None:
            if len(self.histories) < _MOST_SIZES:
                tensors = (i for i, x in enumerate(arguments) if isinstance(x, Tensor))
                self.histories[key] = _History(
                    {i: snapshots.address(arguments[i]) for i in tensors}
                )
            return None
        for i, address in list(history.addresses.items()):
            if snapshots.address(arguments[i]) != address:
                del history.addresses[i]
                history.recordings.clear()
        borrowed = {
            i: snapshots.address(x)
            for i, x in enumerate(arguments if self.name == "backward" else ())
            if isinstance(x, Tensor) and storage_identity(x) in self.lenders
        }
        fitting = [each for each in history.recordings if each.borrowed == borrowed]
        resting = next((each for each in fitting if each.is_free()), None)
        if resting or len(fitting) == _MOST_RECORDINGS:
            return resting
        del history.recordings[:-_MOST_RECORDINGS]  # the forward has been recorded anew since
        try:
            with torch.inference_mode(False), torch.no_grad():  # it serves calls in any mode
                history.recordings.append(_Recording(self, arguments, history.addresses, borrowed))
        except RuntimeError as error:  # as a rule, an operator has waited for the device
            log.warning("remelt: a %s runs without a CUDA graph: %s", self.name, error)
            self.has_failed = True
            self.histories.clear()
            return None
        return history.recordings[-1]


_UNFIT = object()


def _description(x: Any) -> Hashable:
    """All that a recording depends on, but for an address. A hook may give a backward anything."""
    if not isinstance(x, Tensor):
        return x if x is None or type(x) is int else _UNFIT
    if x.layout != torch.strided or x.is_neg() or x.is_conj():
        return _UNFIT
    is_there = snapshots.address(x) or not x.numel()
    return (x.shape, x.stride(), x.dtype, x.device) if is_there else _UNFIT


@dataclass(frozen=True)
class _Output:
    """Where a tensor lies in an argument, or else in one of a recording's storages."""

    argument: int | None
    storage: int | None
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    offset: int  # in bytes
    is_argument: bool = False  # the very tensor


class _Recording:
    def __init__(
        self, owner: _Replayer, arguments: list[Any], still: Iterable[int], borrowed: dict[int, int]
    ) -> None:
        """`borrowed` are the addresses of the arguments that another recording has lent."""
        self.borrowed, fixed = borrowed, {*still, *borrowed}
        moving = [i for i, x in enumerate(arguments) if isinstance(x, Tensor) and i not in fixed]
        self.slots = {i: _like(arguments[i]) for i in moving}
        self.written = [i for i in owner.overwritten if i in self.slots]
        given = [self.slots.get(i, x) for i, x in enumerate(arguments)]
        # These have versions of their own, so that recording advances none of the caller's.
        given = [_alias(x) if isinstance(x, Tensor) else x for x in given]
        outputs, self.start = capture(owner.device, lambda: owner.run(list(given)))
        self.storages: dict[int, Tensor] = {}  # as bytes
        self.outputs = [self._located(x, given) if isinstance(x, Tensor) else x for x in outputs]
        results = self.outputs[: owner.first_lent]
        self.copied = {x.storage for x in results if isinstance(x, _Output)}
        self.lent = [x for key, x in self.storages.items() if key not in self.copied]
        owner.lenders.update(dict.fromkeys(self.storages.keys() - self.copied, self))

    def _located(self, x: Tensor, given: list[Any]) -> _Output:
        key, geometry = storage_identity(x), (x.shape, x.stride(), x.dtype)
        sharing = [
            i for i, y in enumerate(given) if isinstance(y, Tensor) and storage_identity(y) == key
        ]
        for i in sorted(sharing, key=lambda i: given[i] is not x):
            offset = snapshots.address(x) - snapshots.address(given[i])
            if given[i] is x or 0 <= offset < overlap.span(given[i]):
                return _Output(i, None, *geometry, offset, is_argument=given[i] is x)
        if key not in self.storages:
            self.storages[key] = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        return _Output(None, key, *geometry, int(x.storage_offset()) * x.itemsize)

    def is_free(self) -> bool:
        return not any(map(torch_internals.shares_storage, self.lent))

    def replay(self, arguments: list[Any]) -> list[Any]:
        for i, slot in self.slots.items():
            _spanned(slot).copy_(_spanned(arguments[i]))
        self.start()
        for i in self.written:  # not its gaps, which may hold other tensors
            snapshots.copy_into(_alias(arguments[i]), self.slots[i])
        memory = {key: x.clone() if key in self.copied else x for key, x in self.storages.items()}
        bases: dict[int, Tensor] = {}
        outputs = [
            _rebuilt(x, arguments, memory, bases) if isinstance(x, _Output) else x
            for x in self.outputs
        ]
        arguments.clear()
        return outputs


def _rebuilt(
    x: _Output, arguments: list[Any], memory: dict[int, Tensor], bases: dict[int, Tensor]
) -> Tensor:
    """As in the plan, a second output in the same memory is a view of the first."""
    offset = x.offset // x.dtype.itemsize
    if x.argument is not None:
        base: Tensor = arguments[x.argument]
        if x.is_argument:
            return base
        base = base if base.dtype is x.dtype else _spanned(base).view(x.dtype)
        return base.as_strided(x.shape, x.strides, int(base.storage_offset()) + offset)
    assert x.storage is not None
    if (first := bases.get(x.storage)) is not None and first.dtype is x.dtype:
        return first.as_strided(x.shape, x.strides, offset)
    whole = memory[x.storage].view(x.dtype)
    bases[x.storage] = reinterpret(whole, x.shape, x.strides, offset)
    return bases[x.storage]


def _alias(x: Tensor) -> Tensor:
    return reinterpret(x, x.shape, x.stride(), 0)  # type: ignore[no-any-return]


def _spanned(x: Tensor) -> Tensor:
    """Its memory from the first element to the last, whatever gaps and overlaps it has."""
    return reinterpret(x, (overlap.span(x) // x.itemsize,), (1,), 0)  # type: ignore[no-any-return]


def _like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
