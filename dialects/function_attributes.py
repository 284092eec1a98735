"""The attributes of a function, in either dialect. In the IR each has the prefix `melt.`.

A *joint* function holds a forward and its backward, until `partition` splits it. Its arguments are
the forward's and then the *tangents*, which are the gradients of the forward's results. Its
results are the forward's and then the gradients of the forward's arguments.
"""

from . import sizes
from .schema import Count, Declared, Number, Positions, Positive, Sources, optional
from .sizes import Size
from .target import Target

# The sizes that a loop gives to its body: the number of the block, from 1, and its rows.
BLOCK, BLOCK_ROWS = sizes.symbol("s_block"), sizes.symbol("s_rows")


class FunctionAttributes(Declared):
    target_name: str | None = optional("`cpu:<llvm cpu name>` or `cuda:sm_<nn>`", key="target")
    vector_bits: int | None = optional("the width of its vectors")
    hints: dict[str, int] = optional("the value of each size symbol when the graph was traced")
    threads: Positive = optional("how many need a workspace, for a memory budget", default=1)
    deterministic: bool = optional("no threads race for an element, and `empty` fills as in eager")
    branch: bool = optional("another function calls it: a side of a `torch.cond`, or a loop's body")
    rows: Size = optional("body: the rows of all blocks", default=0)
    block_rows: Count = optional("body: the most rows of one block")

    budget: Count | None = optional("the bytes that no call may pass, backward included")
    budget_reserved: Count = optional("the bytes of a budget that earlier graphs of the step hold")
    budget_share: Number = optional("of the rest, what it is to take if it can", default=1.0)
    budget_hints: dict[str, int] = optional("larger sizes, at which it is to hold too if it can")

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
    forward_aim: Count | None = optional("joint: the peak that a budget's fraction stands for")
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

    def largest(self, size: Size) -> Size:
        """In a loop's body: what a size that grows with the block and its rows is at most."""
        if not self.block_rows:
            return size
        blocks, rows = sizes.ceildiv(self.rows, self.block_rows), self.block_rows
        most = {str(BLOCK): blocks, str(BLOCK_ROWS): sizes.minimum(self.rows, rows)}
        return sizes.substitute(size, most)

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
