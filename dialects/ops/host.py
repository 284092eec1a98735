"""Operations that the host runs: calls into torch, and kernels before and after they are built."""

from typing import Annotated, Any

from .. import dtypes, sizes, table
from ..graph import Graph, Node, Tagged, Value, leaves
from ..schema import Count, Effects, Operands, Positions, Positive, integer, optional, required
from ..sizes import Shape
from .constraints import distinct_below, require, same_types
from .memory import Place
from .products import Contract


class Size(Node, name="size", role="host", is_pure=True, takes_objects=True):
    """The Python integer that its type states."""

    def verify(self) -> None:
        require(self.output.expr is not None, "needs a size in its type")


class Call(Node, name="call", role="host", results=None, takes_objects=True, reveals_sizes=True):
    """`torch.ops.<target>(*args, **kwargs)`, whose flattened results are this operation's.

    `args` and `kwargs` hold literals, and tagged entries such as `{torch.operand = 0}`. Tensor
    operands are in memory: they are arguments, or results of `place`, `alias`, `global` or `call`.
    """

    values = Operands()
    target: str = required("the operator, such as `aten.mm.default`")
    args: tuple[Any, ...] = required("its positional arguments")
    kwargs: dict[str, Any] = optional("its arguments by name")
    results: Positions | None = optional("which of the flattened results these are, if not all")
    writes: Positions = optional("it overwrites copies of these operands, which follow its results")
    effects: Effects | None = optional("it runs exactly once, in order with other effects")
    columns: Positive | None = optional("a product into `out` runs in blocks of so many columns")
    reason: str = optional("why a product or a convolution is the library's")
    attention_reason: str = optional("why a product is no part of `melt.attention`")
    flops: sizes.Size = optional("those of the products in the function that it calls", default=0)

    @property
    def is_library(self) -> bool:
        return table.is_library(self.target)

    @property
    def has_effects(self) -> bool:
        return self.effects is not None

    @property
    def is_fence(self) -> bool:
        return self.has_effects and table.is_unknown(self.target)

    @property
    def can_fail(self) -> bool:
        is_loop = self.target == table.FOR_BLOCKS
        return is_loop or (not self.has_effects and table.may_fail(self.target))

    @property
    def destinations(self) -> list[Value]:
        out = self.kwargs.get("out")
        return [self.inputs[out.value]] if out and self.is_library else []

    def verify(self) -> None:
        for item in leaves([self.args, self.kwargs]):
            if isinstance(item, Tagged) and item.tag == "operand":
                is_operand = type(item.value) is int and 0 <= item.value < len(self.inputs)
                require(is_operand, f"has no operand {item.value}")
            elif isinstance(item, Tagged) and item.tag == "size":
                require(isinstance(item.value, str), "needs each 'torch.size' to be a string")
                sizes.parse(item.value)
        out = self.kwargs.get("out") if self.is_library else None
        is_operand = isinstance(out, Tagged) and out.tag == "operand"
        require(out is None or is_operand, "needs 'out' to be a 'torch.operand'")
        distinct_below(self.writes, len(self.inputs), "writes")
        has_results = len(self.writes) <= len(self.outputs)
        require(has_results, "needs a result for each operand that it writes")
        distinct_below(self.results or (), 2**31, "results")


class Draw(Node, name="draw", role="host", has_effects=True):
    """The next words of torch's default CPU generator, as a vector of ui32.

    With a threshold it gives bits instead, packed as by `pack_bits`. Each takes two words, and is
    set if their low 53 bits are below the threshold.
    """

    destination = Operands(most=1)
    count: sizes.Size = required("how many words, or bits")
    threshold: Annotated[int, integer(0, 2**53)] | None = optional("it gives bits")

    @property
    def destinations(self) -> list[Value]:
        return self.destination

    def verify(self) -> None:
        wanted = Value((self.count,), dtypes.U32)
        if self.threshold is not None:
            wanted = Value((sizes.ceildiv(self.count, 8),), dtypes.U8)
        for x in (*self.inputs, self.output):
            require(same_types([x], [wanted]), f"needs a dense result of type {wanted}")


class Fusion(
    Node, name="fusion", role="host", results=None, is_unique=True, can_fail=True, has_body=True
):
    """One kernel. Its block has an argument for each tensor that it reads, and yields its results.

    Once memory is planned, one more operand for each result says where that result is written.
    """

    tensors = Operands()
    body: Graph
    nests: Positions = optional("if it holds independent loop nests, which one gives each result")
    overwrites: tuple[Positions, ...] = optional(
        "each result that could be written over an operand, with that operand"
    )
    in_place: Positions = optional("the results that are written over an operand")
    schedule: dict[str, Any] | None = optional(
        "how its loops map onto the target: see `choose-schedules`"
    )
    refusals: tuple[str, ...] = optional("why it was not merged with its neighbours")

    @property
    def destinations(self) -> list[Value]:
        return self.inputs[len(self.body.inputs) :]

    def verify(self) -> None:
        body, results = self.body, self.outputs
        read = self.inputs[: len(body.inputs)]
        require(same_types(read, body.inputs), "needs a block argument of each operand's type")
        require(same_types(body.outputs, results), "must yield its results' types")
        is_planned = same_types(self.destinations, results)
        require(is_planned or not self.destinations, "needs a destination of each result's type")
        require(len(self.nests) in (0, len(results)), "needs an entry of 'nests' for each result")
        distinct_below(self.in_place, len(results), "in_place")
        for pair in self.overwrites:
            is_valid = len(pair) == 2 and pair[0] < len(results) and pair[1] < len(read)
            require(is_valid, "needs a result and an operand in each of its 'overwrites'")
        for inner in body.nodes:
            is_kernel_work = inner.role in ("view", "compute", "root") or isinstance(inner, Place)
            require(is_kernel_work, f"cannot hold 'melt.{inner.op}'")
        is_planned = all(product.chain for product in body.all(Contract))
        require(is_planned, "cannot hold a product that has no 'chain'")


class Launch(Node, name="launch", role="host", results=None, is_unique=True):
    """Runs a generated kernel. Its last operands are where its results are written.

    On a GPU the kernel may assume that addresses are aligned. If a call breaks what it assumes,
    its *general variant* runs instead, whose name ends in `_general`.
    """

    tensors = Operands()
    kernel: str = required("the kernel's name")
    sizes: Shape = required("the integers that it is given after its operands")
    schedules: tuple[str, ...] = optional("the kinds of its loop nests")
    limits: Shape = optional("sizes that must be below 2^31 for its 32-bit indices to be right")
    effects: Effects | None = optional("`random`: it also takes the CPU generator's state")
    workspace: Count = optional("on a CPU: the bytes of memory that it borrows for each thread")
    shape: Shape | None = optional("on a GPU: its blocks, and each one's threads and shared bytes")
    general: Shape | None = optional("the same for the general variant")
    aligned: Positions | None = optional("the operands that it assumes to be aligned")
    zeros: Shape | None = optional("the sizes that it assumes to be 0")

    @property
    def has_effects(self) -> bool:
        return self.effects is not None

    @property
    def destinations(self) -> list[Value]:
        return self.inputs[len(self.inputs) - len(self.outputs) :]

    def verify(self) -> None:
        require(len(self.inputs) >= len(self.outputs), "lacks destinations")
