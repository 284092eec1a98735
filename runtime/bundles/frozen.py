"""Weights that a bundle holds in another form than their own: packed, or as a source of others.

Kernels read what is *stored*, which nobody writes to. Whoever asks a module for such a weight is
*lent* a copy in its own layout. Each call first looks at what is on loan. What has changed is
stored anew, and what nobody holds any more is dropped. So no weight is resident twice for long.

A copy-on-write snapshot shows every write, also one through `.data`: the tensor's address moves.
A write that another thread has under way meanwhile shows in the version once it ends.
"""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import forks, snapshots, torch_internals
from ..plans.plan import Data, Function
from . import packing, validation

log = logging.getLogger("remelt")
lock = forks.RenewedLock()


@dataclass(eq=False)
class Weight:
    """It stands in its modules' tables unless it is on loan. `value` is from a signature."""

    owner: "Frozen"
    value: Data
    stored: torch.Tensor
    is_parameter: bool
    requires_grad: bool
    homes: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    snapshot: torch.Tensor | None = None  # of the tensor on loan, as it was when it was stored
    version: int = 0  # likewise
    is_settled: bool = True  # nobody could have been writing to it then

    def plain(self) -> torch.Tensor:
        """In its own layout, and in new memory."""
        shape, strides = self.value["shape"], self.value["strides"]
        if "packing" in self.value:
            return packing.unpack(self.stored, self.value["packing"], shape, strides)
        return snapshots.copy(self.stored, strides)

    def lend(self) -> None:
        """Afterwards its tables have a tensor."""
        with lock.current, _unobserved():
            if self not in self.owner.lent:
                self.hand_out(self.plain())
                self.watch(self.held())
                self.is_settled = True
                self.owner.lent[self] = None
                self.owner.release(self.stored)

    def watch(self, tensor: torch.Tensor) -> torch.Tensor:
        self.version, self.snapshot = _version(tensor), None  # whose memory is then free
        self.snapshot = snapshots.take(tensor.detach())
        return self.snapshot

    def is_stored_as(self, tensor: Any) -> bool:
        old = self.snapshot
        if old is None or not _is_plain(tensor) or _version(tensor) != self.version:
            return False
        is_alike = (tensor.dtype, tensor.shape, tensor.stride()) == (
            old.dtype,
            old.shape,
            old.stride(),
        )
        return (
            is_alike and snapshots.address(tensor) == snapshots.address(old) and not tensor.is_neg()
        )

    def hand_out(self, tensor: torch.Tensor) -> None:
        self.put(nn.Parameter(tensor, self.requires_grad) if self.is_parameter else tensor)

    def held(self, home: int = 0) -> Any:
        return dict.__getitem__(*self.homes[home])

    def put(self, entry: Any) -> None:
        for table, name in self.homes:
            dict.__setitem__(table, name, entry)


class Needs(NamedTuple):
    """What one variant of the program takes, after its other arguments."""

    weights: list[Weight]
    sources: list[Weight]  # of `prepare`
    prepare: Function | None
    derived: list[packing.Packing | None]  # for each of its results


class Frozen:
    """`release` is told of each stored tensor whose pages need not stay resident."""

    def __init__(self, release: Callable[[torch.Tensor], None]) -> None:
        self.release = release
        self.weights: dict[str, Weight] = {}  # by their first paths
        self.needs: dict[int, Needs] = {}  # by the numbers of the variants
        self.lent: dict[Weight, None] = {}
        self._inputs: dict[int, list[torch.Tensor]] = {}
        self._has_warned = False

    def inputs(self, variant: int) -> list[torch.Tensor]:
        """The variant's stored weights, and then what is derived from them."""
        if self.lent:
            self.follow()
        found = self._inputs.get(variant)
        if found is None:
            with lock.current, _unobserved():
                if (found := self._inputs.get(variant)) is None:
                    found = self._inputs[variant] = self._prepared(self.needs[variant])
        return found

    def _prepared(self, needs: Needs) -> list[torch.Tensor]:
        found = [weight.stored for weight in needs.weights]
        if needs.prepare is None:
            return found
        results = needs.prepare(
            [x.plain() if "packing" in x.value else x.stored for x in needs.sources]
        )
        for weight in needs.sources:
            self.release(weight.stored)
        for layout in needs.derived:
            result = results.pop(0)
            found.append(result if layout is None else packing.pack(result, layout))
        return found

    def follow(self) -> None:
        """Store what has changed. A call that is running keeps the tensors that it was given."""
        with lock.current:
            for weight in list(self.lent):
                _validate_ties(weight)
                if not self._take_back(weight) and not weight.is_stored_as(weight.held()):
                    self._store(weight, weight.held())
                    weight.is_settled = False

    def _store(self, weight: Weight, tensor: torch.Tensor) -> None:
        old, value = weight.stored, weight.value
        shape, strides = tuple(value["shape"]), tuple(value["strides"])
        validation.require_tensor(tensor, shape, strides, old.dtype, old.device, value["name"])
        with _unobserved():
            snapshot, layout = weight.watch(tensor), value.get("packing")
            weight.stored = (
                packing.pack(snapshot, layout) if layout else snapshots.copy(snapshot, strides)
            )
        self._inputs = {}
        self.release(old)
        if not (self._has_warned or snapshots.can_share(tensor)):
            self._has_warned = True
            log.warning(
                "remelt: '%s' shares its memory with NumPy, a file, another process or a larger "
                "tensor, so each call of the bundle prepares it anew: assign a clone of it",
                value["name"],
            )

    def _take_back(self, weight: Weight) -> bool:
        """If nothing refers to the tensor or to its memory. Only letting go of them can tell."""
        if not _may_be_dropped(weight):
            return False
        tensor = weight.held()
        weight.is_parameter, weight.requires_grad = (
            type(tensor) is nn.Parameter,
            tensor.requires_grad,
        )
        with _unobserved():
            itself, data = weakref.ref(tensor), tensor.detach()
        weight.put(weight)
        del tensor
        if (survivor := itself()) is not None:
            weight.put(survivor)
            return False
        try:
            if not (weight.is_settled and weight.is_stored_as(data)):
                self._store(weight, data)
        except BaseException:
            weight.hand_out(data)
            raise
        memory, offset = weakref.ref(data.untyped_storage()), data.storage_offset()
        del data
        if (storage := memory()) is None:
            weight.snapshot = None
            del self.lent[weight]
            return True
        geometry = weight.value["shape"], weight.value["strides"]
        with _unobserved():
            weight.hand_out(weight.stored.new_empty(0).set_(storage, offset, *geometry))
        weight.version = _version(weight.held())
        return False


def _validate_ties(weight: Weight) -> None:
    tensor, name = weight.held(), weight.value["name"]
    for home, path in enumerate(weight.value["paths"]):
        if weight.held(home) is not tensor:
            validation.require_tied(tensor, weight.held(home), name, path, False, False)
    if torch_internals.dual_level() >= 0 and isinstance(tensor, torch.Tensor):
        validation.require_no_tangents([tensor], [name])


def _may_be_dropped(weight: Weight) -> bool:
    """Nothing would be lost with it, and no other tensor or process has its memory."""
    tensor = weight.held()
    if not _is_plain(tensor) or any(weight.held(i) is not tensor for i in range(len(weight.homes))):
        return False
    is_bare = tensor.is_leaf and tensor.grad is None and not vars(tensor)
    return is_bare and snapshots.is_watched(tensor) and not torch_internals.shares_storage(tensor)


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        return False
    return (
        tensor.layout == torch.strided
        and not tensor.is_nested
        and torch_internals.has_storage(tensor)
    )


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else torch_internals.version_of(tensor)


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Whatever modes the caller has, these are ordinary tensors."""
    with torch.inference_mode(False), torch.no_grad(), torch_internals.without_dispatch_modes():
        yield
