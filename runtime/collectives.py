"""Starts collectives on the user's process groups. Each function returns something to wait for.

Gloo gathers through a buffer of its own, and scatters a sum by reducing a copy of the whole. So
where `direct` allows it, a small gloo group sends each peer just its share instead, from and into
the tensors themselves. That takes about half the time.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from . import torch_internals

MAX_DIRECT_RANKS = 8  # beyond this, a ring's few connections are better than one for each pair
_TAG = 0x52656D6C  # of our sends, which must match none of the user's


def all_reduce(x: Tensor, *, group: str, op: str) -> Any:
    return _group(group).allreduce([x], _reducing(distributed.AllreduceOptions(), op))


def broadcast(x: Tensor, *, group: str, root: int) -> Any:
    options = distributed.BroadcastOptions()
    options.rootRank = root
    return _group(group).broadcast([x], options)


def all_to_all(x: Tensor, out: Tensor, *, group: str, sends: list[int], receives: list[int]) -> Any:
    return _group(group).alltoall_base(out, x, receives, sends)


def all_gather(x: Tensor, out: Tensor, *, group: str, ranks: int, direct: bool) -> Any:
    found = _group(group, ranks)
    if not (gloo := direct and _direct_backend(found, x)):
        return torch_internals.all_gather_of(found)(out.view(-1), x.view(-1))
    rows, rank = out.view(ranks, -1).unbind(), found.rank()
    exchange = _Exchange(gloo, [(x, rows[peer], peer) for peer in _peers(found)])
    rows[rank].copy_(x.view(-1))
    return exchange


def reduce_scatter(x: Tensor, out: Tensor, *, group: str, op: str, ranks: int, direct: bool) -> Any:
    found = _group(group, ranks)
    if not (gloo := direct and op == "sum" and x.is_floating_point() and _direct_backend(found, x)):
        options = _reducing(distributed.ReduceScatterOptions(), op)
        return torch_internals.reduce_scatter_of(found)(out.view(-1), x.view(-1), options)
    rows, total = x.view(ranks, -1).unbind(), out.view(-1)
    parts = [total, *(torch.empty_like(total) for _ in range(ranks - 2))]
    trades = [(rows[peer], part, peer) for peer, part in zip(_peers(found), parts, strict=True)]
    return _Exchange(gloo, trades, total, [rows[found.rank()], *parts[1:]])


def wait(work: Any) -> None:
    if work is not None:
        work.wait()


def drain(pending: Iterable[Any]) -> None:
    """Wait while another error is being raised, which a failing wait must not replace."""
    for work in pending:
        with contextlib.suppress(RuntimeError):
            wait(work)


def assume(*, facts: list[int]) -> None:
    """Bucketing took each of these size expressions to be at least 0."""
    if min(facts) < 0:
        raise RuntimeError(
            "at these sizes other ranks may bucket their collectives differently: "
            "compile for them, or without the option bucket_collectives"
        )


def _group(name: str, ranks: int | None = None) -> Any:
    found = torch_internals.process_group(name)
    if ranks not in (None, found.size()):
        raise RuntimeError(f"group {name!r} has {found.size()} ranks, but tracing saw {ranks}")
    return found


def _reducing(options: Any, op: str) -> Any:
    options.reduceOp = getattr(distributed.ReduceOp, op.upper())
    return options


def _direct_backend(group: Any, x: Tensor) -> Any:
    """The group's gloo backend, if it should exchange `x` directly, or else None."""
    if not (x.is_cpu and x.numel() and 1 < group.size() <= MAX_DIRECT_RANKS):
        return None
    return torch_internals.gloo_backend(group)


def _peers(group: Any) -> list[int]:
    """Each rank begins with its right neighbour, so that no link is asked for by all at once."""
    rank, size = group.rank(), group.size()
    return [(rank + step) % size for step in range(1, size)]


class _Exchange:
    """Trades of (what to send, where to receive, peer). Then `terms` are added to `total`."""

    def __init__(
        self,
        gloo: Any,
        trades: Sequence[tuple[Tensor, Tensor, int]],
        total: Tensor | None = None,
        terms: Sequence[Tensor] = (),
    ) -> None:
        self.works = [gloo.recv([into], peer, _TAG) for _, into, peer in trades]
        self.works += [gloo.send([sent], peer, _TAG) for sent, _, peer in trades]
        self.total, self.terms = total, terms
        # By themselves, sends would keep the timeout that the group was created with.
        self.timeout = torch_internals.timeout_of(gloo)

    def wait(self) -> None:
        for work in self.works:
            work.wait(self.timeout)
        for term in self.terms:
            torch.add(self.total, term, out=self.total)  # type: ignore[arg-type]


STARTS = (all_reduce, broadcast, all_to_all, all_gather, reduce_scatter)
WAIT = "remelt.wait"
HELPERS: dict[str, Any] = {f"remelt.{each.__name__}": each for each in (*STARTS, wait, assume)}
