"""Keeps a backward's dependences the same on a rank whose shard is empty.

For an empty tensor, some of autograd's formulas (those of `cat` and `repeat`) return fresh zeros
and ignore the gradient that they were given. Two collectives would then seem independent on that
rank alone, and it would put them into one bucket while its peers send two messages.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from ...torch_internals.fake_tensors import FakeTensor, is_known


@contextlib.contextmanager
def tying(nodes: Iterable[Any]) -> Iterator[None]:
    """While these nodes of autograd's are traced, make such zeros follow from that gradient."""
    with contextlib.ExitStack() as hooks:
        for node in nodes:
            hooks.enter_context(node.register_hook(_tie))
        yield


def _tie(results: tuple[Any, ...], given: tuple[Any, ...]) -> tuple[Any, ...] | None:
    tensors = [x for x in (*results, *given) if type(x) is FakeTensor]
    if not any(is_known(x.numel() == 0) for x in tensors):
        return None

    def tied(result: Any) -> Any:
        for source in given:
            if type(result) is type(source) is FakeTensor:
                result = result + source.new_zeros((), dtype=result.dtype, device=result.device)
        return result

    return tuple(map(tied, results))
