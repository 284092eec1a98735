"""What a plan's calls reach: torch's operators, a little scalar arithmetic, and our own helpers."""

import builtins
import math
import operator
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import collectives, snapshots, torch_internals
from . import assignments, attention, blocks, control_flow, philox

_SCALAR_FUNCTIONS: dict[str, tuple[Any, str]] = {
    "operator": (
        operator,
        "abs add and_ eq floordiv ge getitem gt invert le lshift lt mod mul ne neg not_ or_ pos pow"
        " rshift sub truediv xor",
    ),
    "math": (math, "acos asin atan ceil cos cosh exp floor log log2 sin sinh sqrt tan tanh trunc"),
    "builtins": (builtins, "abs bool float int max min pow round"),
}
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")  # their own bindings are quicker than `torch.ops`
_VECTOR_BYTES = 16
NAMED = {torch.dtype: "dtype", torch.layout: "layout", torch.memory_format: "memory_format"}


class EarlyMismatch(RuntimeError):
    """A call's result is not what tracing saw, and the plan has not had any effect yet."""


def resolve(target: str) -> Callable[..., Any]:
    """The function that a call names. A plan cannot reach anything else in the process."""
    space, _, rest = target.partition(".")
    name, _, overload = rest.partition(".")
    found: Any = None
    if target in _HELPERS:
        found = _HELPERS[target]
    elif space in _SCALAR_FUNCTIONS:
        module, names = _SCALAR_FUNCTIONS[space]
        found = getattr(module, rest) if rest in names.split() else None
    elif space == "torch" and not overload and name.lstrip("_").startswith("sym_"):
        found = getattr(torch, name, None)
    elif space == "aten" and name in PRODUCTS and overload in ("default", "out"):
        found = getattr(torch, name)
    else:
        found = torch.ops
        for part in (space, name, overload):
            found = getattr(found, part, None)
        found = found if isinstance(found, torch_internals.OpOverload) else None
    if found is None:
        raise LookupError(f"unknown operator {target!r}; if it is a custom one, import it first")
    return found  # type: ignore[no-any-return]


def timed(function: Callable[..., Any], step: dict[str, Any]) -> Callable[..., Any]:
    """Leaves in the step how long the host took over its latest call."""

    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        results = function(*args, **kwargs)
        step["seconds"] = time.perf_counter() - start
        return results

    return call


def named(kind: str, name: str) -> Any:
    """The dtype, layout or memory format of that name, or the number that is spelled so."""
    if kind in ("float", "complex"):  # JSON has no infinities
        return float(name) if kind == "float" else complex(name)
    found = vars(torch).get(name)
    if NAMED.get(type(found)) != kind:
        raise ValueError(f"{name!r} is not a {kind}")
    return found


def leaves(result: Any) -> list[Any]:
    """What nested lists and tuples hold, None included. This is far quicker than a pytree."""
    if isinstance(result, list | tuple):
        return [leaf for item in result for leaf in leaves(item)]
    return [result]


def multiply_by_columns(columns: int, a: Tensor, b: Tensor, *, out: Tensor) -> Tensor:
    for first in range(0, out.shape[1], columns):
        torch.mm(a, b[:, first : first + columns], out=out[:, first : first + columns])
    return out


def aligned(operand: Any) -> Any:
    """For a GPU's library, which may take vectors for granted that eager's operand would allow.

    Ours may be a slice where eager has a copy, or lie anywhere in a bucket.
    """
    is_askew = isinstance(operand, Tensor) and snapshots.address(operand) % _VECTOR_BYTES
    return snapshots.copy(operand, operand.stride()) if is_askew else operand


def conform(
    tensor: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, what: str
) -> Tensor:
    """`tensor` as kernels expect it. A library's result may not have the strides we predicted."""
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise RuntimeError(
            f"{what} is {tensor.dtype}{list(tensor.shape)}, but tracing saw {dtype}{list(shape)}"
        )
    pairs = zip(shape, strides, tensor.stride(), strict=True)
    is_alike = 0 in shape or all(size == 1 or a == b for size, a, b in pairs)
    # A tensor of zeros has no memory, nor has a wrapper such as a collective's pending result.
    is_lazy = tensor.is_neg() or (0 not in shape and not snapshots.address(tensor))
    return tensor if is_alike and not is_lazy else snapshots.copy(tensor, strides)


def repair(
    tensor: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    policy: str | None,
    what: str,
) -> Tensor:
    """For a result that is missing, or has another type, shape or device: see `plan`."""
    if tensor is None and (policy == "convert" or 0 in shape):
        return torch.zeros(shape, dtype=dtype, device=device)
    if (
        tensor is not None
        and tensor.shape == shape
        and (policy == "convert" or tensor.dtype is dtype)
    ):
        return tensor.to(device, dtype)
    found = "None" if tensor is None else f"{tensor.dtype}{list(tensor.shape)}"
    reason = f"{what} is {found}, but tracing saw {dtype}{list(shape)}"
    raise EarlyMismatch(reason) if policy == "restart" else RuntimeError(reason)


def _scalar(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A number or a 0-d host tensor on the device. A fill, unlike a copy, does not synchronise."""
    number = value.item() if isinstance(value, Tensor) else value
    if device.type == "cpu":
        return torch.tensor(number, dtype=dtype, device="cpu")
    return torch.empty((), dtype=dtype, device=device).fill_(number)


def _check_nonempty(count: int, is_index_error: bool, message: str) -> None:
    if count == 0:
        raise (IndexError if is_index_error else RuntimeError)(message)


def _check_fits(value: Any, dtype: str, lowest: float, highest: float) -> None:
    """Eager's check of a number or a 0-d tensor. A floating-point type has floats for bounds."""
    number = value.item() if isinstance(value, Tensor) else value
    if isinstance(highest, float) and not math.isfinite(number):
        return
    if lowest == 0 and isinstance(number, int):  # an unsigned type takes -1 for its largest value
        lowest = -highest
    if not lowest <= number <= highest:
        raise RuntimeError(f"value cannot be converted to type {dtype} without overflow")


def as_real(z: Tensor) -> Tensor:
    """A snapshot, since no pass knows that a write to `z` would change it."""
    return torch.view_as_real(snapshots.take(z.resolve_conj().resolve_neg()))


def _as_complex(parts: Tensor) -> Tensor:
    """Unlike a view, it may be written in place when autograd has it."""
    return torch.view_as_complex(parts).detach()


def _settle_ties(
    indices: Tensor, is_tied: Tensor, x: Tensor, name: str, axis: int, is_descending: bool
) -> Tensor:
    """Which of two equal elements goes first depends on the C++ library. So ask it."""
    settled = indices.clone()
    if not is_tied.any():
        return settled
    if name == "sort":  # whose algorithm depends on the layout
        return x.argsort(axis, is_descending)
    rows, count = is_tied.movedim(axis, -1)[..., 0], indices.shape[axis]
    found = x.movedim(axis, -1)[rows].topk(count, largest=is_descending)
    settled.movedim(axis, -1)[rows] = found.indices
    return settled


_HELPERS: dict[str, Callable[..., Any]] = {
    **control_flow.HELPERS,
    **collectives.HELPERS,
    "remelt.check_nonempty": _check_nonempty,
    "remelt.check_fits": _check_fits,
    "remelt.assign_data.default": assignments.assign,
    "remelt.for_blocks": blocks.for_blocks,
    "remelt.copy": snapshots.copy,
    "remelt.store": snapshots.copy_into,
    "remelt.snapshot": snapshots.take,
    "remelt.scalar": _scalar,
    "remelt.reserve_philox": philox.reserve,
    "remelt.as_real": as_real,
    "remelt.as_complex": _as_complex,
    "remelt.settle_ties": _settle_ties,
    "remelt.scaled_dot_product_attention.default": attention.forward,
    "remelt.scaled_dot_product_attention_backward.default": attention.backward,
}
