"""The modules that hold a loaded bundle's state, and refuse any change that its code would miss.

A bundle records its tensors' paths but not its modules' classes, so it cannot tell whether another
module computes the same. The refusals come where the change is made, and so cost a call nothing.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from torch import nn

from .. import torch_internals
from .frozen import Weight, lock

_ADVICE = (
    "a bundle's code is fixed, and only the tensors that it has can be replaced, as by "
    "load_state_dict: for any other change, export the changed model"
)


class _Table(dict[str, Any]):
    """It remembers the `names` that it started with. `prefix` is the path of its module."""

    def __init__(self, prefix: str, items: Mapping[str, Any], names: Iterable[str] = ()) -> None:
        super().__init__(items)
        self.prefix, self.names = prefix, frozenset(names or items)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.prefix, dict(self), self.names)


class Tensors(_Table):
    """A module's parameters or its buffers. It takes no new name, and lends out frozen weights."""

    items, values = Mapping.items, Mapping.values  # type: ignore[assignment]

    def __iter__(self) -> Iterator[str]:
        """With this, `dict` does not copy the entries past `__getitem__`."""
        return super().__iter__()

    def __getitem__(self, name: str) -> Any:
        while type(entry := super().__getitem__(name)) is Weight:
            entry.lend()
        return entry

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __setitem__(self, name: str, tensor: Any) -> None:
        if name not in self.names:
            raise RuntimeError(f"cannot add '{self.prefix}{name}': {_ADVICE}")
        with lock.current:
            self.get(name)  # a frozen weight is followed while it is on loan
            super().__setitem__(name, tensor)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, name: str, *default: Any) -> Any:
        with lock.current:
            self.get(name)
            return super().pop(name, *default)

    def __missing__(self, name: str) -> NoReturn:
        raise RuntimeError(f"'{self.prefix}{name}' has been removed, but {_ADVICE}")


class Children(_Table):
    """A module's children. Even a new name is refused: it may be that of a child without state."""

    def __setitem__(self, name: str, child: Any) -> None:
        if name not in self or self[name] is not child:
            raise RuntimeError(f"cannot set the module '{self.prefix}{name}': {_ADVICE}")

    def __delitem__(self, name: str) -> NoReturn:
        raise RuntimeError(f"cannot remove the module '{self.prefix}{name}': {_ADVICE}")

    def pop(self, name: str, default: Any = None) -> NoReturn:
        self.__delitem__(name)


class Holder(nn.Module):
    """Stands where the exported model had a module with state. It is never called."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":
            raise RuntimeError(f"a forward on a child of a bundle would never run: {_ADVICE}")
        super().__setattr__(name, value)

    def _refuse_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"a hook on a child of a bundle would never run: {_ADVICE}")

    register_forward_hook = register_forward_pre_hook = _refuse_hook
    register_backward_hook = register_full_backward_hook = _refuse_hook
    register_full_backward_pre_hook = _refuse_hook


def seal(root: nn.Module) -> None:
    """Fix the children of `root` and of those below it, and the names of their tensors."""
    for path, module in list(root.named_modules()):
        prefix = f"{path}." if path else ""
        torch_internals.replace_tables(
            module,
            Tensors(prefix, torch_internals.parameters_of(module)),
            Tensors(prefix, torch_internals.buffers_of(module)),
            Children(prefix, torch_internals.children_of(module)),
        )
