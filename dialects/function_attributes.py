"""The attributes of a function, in either dialect. In the IR each has the prefix `melt.`.

A *joint* function holds a forward and its backward, until `partition` splits it. Its arguments are
the forward's and then the *tangents*, which are the gradients of the forward's results. Its
results are the forward's and then the gradients of the forward's arguments.
"""

from .schema import (
    FLAG,
    INTEGER,
    POSITIONS,
    STRING,
    STRINGS,
    AttributeType,
    Declared,
    attribute,
    integer,
    list_of,
)
from .target import Target

_HINTS = AttributeType(
    "a dictionary of integers",
    lambda data: type(data) is dict and all(map(INTEGER.admits, data.values())),
)


class FunctionAttributes(Declared):
    target_name: str | None = attribute(
        STRING, "the machine: `cpu:<llvm cpu name>` or `cuda:sm_<nn>`", default=None, key="target"
    )
    vector_bits: int | None = attribute(INTEGER, "the width of its vectors", default=None)
    hints: dict[str, int] = attribute(
        _HINTS, "the value of each size symbol when the graph was traced", default={}
    )
    deterministic: bool = attribute(
        FLAG, "no threads may race for an element, and `empty` fills as in eager", default=False
    )
    branch: bool = attribute(FLAG, "it is one side of a `torch.cond`", default=False)

    forward_inputs: int | None = attribute(
        integer(0), "joint: how many arguments are not tangents", default=None
    )
    forward_outputs: int | None = attribute(
        integer(0), "joint: how many results are not gradients", default=None
    )
    forward_overwrites: tuple[int, ...] = attribute(
        POSITIONS, "joint: the arguments that the caller overwrites before the backward", default=()
    )
    forward_weights: tuple[int, ...] = attribute(
        POSITIONS, "joint: the arguments that outlive the step in any case", default=()
    )
    forward_exposed_arguments: tuple[int, ...] = attribute(
        POSITIONS, "joint: arguments that eager does not save, so the caller may change", default=()
    )
    forward_exposed_results: tuple[int, ...] = attribute(
        POSITIONS, "joint: results that eager does not save, so the caller may change", default=()
    )
    forward_replays: bool = attribute(
        FLAG, "joint: the caller may run the forward again, for a second derivative", default=False
    )

    saved_count: int = attribute(
        integer(0), "forward: how many of its results are for the backward", default=0, key="saved"
    )
    saved_reasons: tuple[str, ...] = attribute(
        STRINGS, "forward: why each of those tensors is saved", default=(), key="reasons"
    )
    snapshots: tuple[int, ...] = attribute(
        POSITIONS, "forward: which saved tensors are snapshots of arguments", default=()
    )
    saved_arguments: tuple[int, ...] = attribute(
        list_of(integer(-1), "a list of positions or -1"),
        "forward: the argument that each saved tensor stands for, or -1",
        default=(),
        key="arguments",
    )
    replay_needs: tuple[int, ...] | None = attribute(
        POSITIONS, "forward: the arguments whose values its gradients depend on", default=None
    )
    peak_limit: int | None = attribute(
        INTEGER, "forward: the most bytes that a step with collectives may need", default=None
    )

    @property
    def target(self) -> Target:
        return Target.of(self.attrs)

    @property
    def is_joint(self) -> bool:
        return self.forward_inputs is not None and self.forward_outputs is not None

    def verify_attributes(self, arguments: int, results: int) -> None:
        """Raise ValueError unless they suit a function with so many arguments and results."""
        Target.of(self.attrs)
        for key, count in (("forward_inputs", arguments), ("forward_outputs", results)):
            if self.attrs.get(key, 0) > count:
                raise ValueError(f"'melt.{key}' must be between 0 and {count}")
        for key, count in (
            ("forward_overwrites", self.forward_inputs or 0),
            ("forward_weights", self.forward_inputs or 0),
            ("forward_exposed_arguments", self.forward_inputs or 0),
            ("forward_exposed_results", self.forward_outputs or 0),
        ):
            if any(position >= count for position in self.attrs.get(key, ())):
                raise ValueError(f"'melt.{key}' must list positions below {count}")
