"""The attributes of a function, in either dialect. In the IR each has the prefix `melt.`.

A *joint* function holds a forward and its backward, until `partition` splits it. Its arguments are
the forward's and then the *tangents*, which are the gradients of the forward's results. Its
results are the forward's and then the gradients of the forward's arguments.
"""

from .schema import Count, Declared, Positions, Positive, Sources, optional
from .target import Target


class FunctionAttributes(Declared):
    target_name: str | None = optional("`cpu:<llvm cpu name>` or `cuda:sm_<nn>`", key="target")
    vector_bits: int | None = optional("the width of its vectors")
    hints: dict[str, int] = optional("the value of each size symbol when the graph was traced")
    threads: Positive = optional("how many need a workspace, for a memory budget", default=1)
    deterministic: bool = optional("no threads race for an element, and `empty` fills as in eager")
    branch: bool = optional("it is one side of a `torch.cond`")

    forward_inputs: Count | None = optional("joint: how many arguments are not tangents")
    forward_outputs: Count | None = optional("joint: how many results are not gradients")
    forward_overwrites: Positions = optional(
        "joint: the arguments that the caller overwrites before the backward"
    )
    forward_weights: Positions = optional("joint: the arguments that outlive the step in any case")
    forward_exposed_arguments: Positions = optional(
        "joint: arguments that eager does not save, so the caller may change"
    )
    forward_exposed_results: Positions = optional(
        "joint: results that eager does not save, so the caller may change"
    )
    forward_replays: bool = optional(
        "joint: the caller may run the forward again, for a second derivative"
    )

    frozen: Positions | None = optional("arguments that seldom change, until they are packed")
    sources: Positions = optional("the arguments that `@prepare` takes")
    derived: Count = optional("how many of its last arguments `@prepare` gives")
    packings: tuple[Positions, ...] | None = optional(
        "each argument that lies in panels, with their axis, width and group: see `pack-weights`"
    )

    saved_count: Count = optional("forward: how many results are for the backward", key="saved")
    saved_reasons: tuple[str, ...] = optional("forward: why each tensor is saved", key="reasons")
    snapshots: Positions = optional("forward: which saved tensors are snapshots of arguments")
    saved_arguments: Sources = optional(
        "forward: the argument that each saved tensor stands for, or -1", key="arguments"
    )
    replay_needs: Positions | None = optional("forward: the arguments that gradients depend on")
    peak_limit: int | None = optional("forward: the most bytes for a distributed step's tensors")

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
        if any(len(entry) != 4 or 0 in entry[2:] for entry in self.packings or ()):
            raise ValueError(
                "'melt.packings' needs a position, an axis, a width and a group in each"
            )
        packed = (entry[0] for entry in self.packings or ())
        if any(i >= arguments for i in (*(self.frozen or ()), *self.sources, *packed)):
            raise ValueError(f"the attributes of its weights must list positions below {arguments}")
        for key in ("overwrites", "weights", "exposed_arguments", "exposed_results"):
            count = (self.forward_outputs if key == "exposed_results" else self.forward_inputs) or 0
            if any(position >= count for position in self.attrs.get(f"forward_{key}", ())):
                raise ValueError(f"'melt.forward_{key}' must list positions below {count}")
