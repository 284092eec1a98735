"""Writes a host program as the launch plan that `runtime.plans.plan` describes."""

from collections.abc import Container
from typing import Any

from torch_mlir import ir

from ..dialects import table
from ..dialects.graph import Graph, Node, Tagged, Value
from ..dialects.sizes import Expr
from ..transforms.analysis.layout import under_aliases

Data = dict[str, Any]


def source_of(loc: ir.Location | None) -> str:
    """The user's `file:line`, or an empty string."""
    while isinstance(loc, ir.NameLoc):
        loc = loc.child_loc
    return f"{loc.filename}:{loc.start_line}" if isinstance(loc, ir.FileLineColLoc) else ""


def plain(data: Any) -> Any:
    """An attribute as JSON can hold it."""
    if isinstance(data, Tagged):
        return {data.tag: repr(complex(*data.value)) if data.tag == "complex" else data.value}
    if isinstance(data, tuple | list):
        return [plain(item) for item in data]
    if isinstance(data, dict):
        return {key: plain(item) for key, item in data.items()}
    if isinstance(data, float):
        return {"float": repr(data)}
    return str(data) if isinstance(data, Expr) else data


def _with_tagged_sizes(data: Any) -> Any:
    return [{"size": str(size)} for size in data] if isinstance(data, tuple) else data


def plan_of(graph: Graph, checks_arguments: bool, opaque: Container[Value] = ()) -> Data:
    """The `opaque` values need not be as they were traced."""
    return _Planner(graph, opaque).plan(checks_arguments)


class _Planner:
    """A result that is written into an operand has that operand's number."""

    def __init__(self, graph: Graph, opaque: Container[Value]) -> None:
        self.graph, self.opaque = graph, opaque
        self.has_effects = False  # so far
        self.numbers: dict[Value, int] = {}
        self.memory: list[int] = []  # for each number, the first one with the same storage
        self.holders: list[int] = []  # for each number, how many live values have it
        self.steps: list[Data] = []
        self.overwritten: dict[int, None] = {}

    def define(self, value: Value, sharing: Value | None = None) -> Data:
        number = len(self.memory)
        self.memory.append(number if sharing is None else self.memory[self.numbers[sharing]])
        self.numbers[value] = number
        self.holders.append(1)
        if not value.is_tensor:
            return {"id": number} | ({} if value.expr is None else {"size": plain(value.expr)})
        if value in self.opaque and value.node is None:
            return {"id": number}
        geometry = {"shape": plain(value.shape), "strides": plain(value.strides)}
        return {"id": number, "dtype": value.dtype.torch, **geometry}

    def rename(self, value: Value, same: Value) -> None:
        self.numbers[value] = self.numbers[same]
        self.holders[self.numbers[same]] += 1

    def plan(self, checks_arguments: bool) -> Data:
        graph = self.graph
        inputs = [self.define(value) | {"is_checked": checks_arguments} for value in graph.inputs]
        returned = {self.numbers[x] for x in map(under_aliases, graph.outputs) if x.node is None}
        for number in returned:
            self.holders[number] += 1
        for node in graph.nodes:
            self.has_effects |= node.has_effects and node.op != "free"
            if step := getattr(self, f"_{node.op}")(node):
                self.steps.append(step)
        outputs = self._outputs(returned)
        overwritten = [number for number in self.overwritten if number < len(inputs)]
        return {
            "name": graph.name,
            "inputs": inputs,
            "steps": self.steps,
            "outputs": outputs,
            "overwritten": overwritten,
            "assumes": [str(n) for x in graph.nodes if x.op == "assume" for n in x.attrs["sizes"]],
        }

    def _outputs(self, returned: set[int]) -> list[int]:
        """Results that share memory must share a version counter, which takes true views."""
        first = {number: number for number in returned}
        outputs = []
        for value in self.graph.outputs:
            number = self.numbers[value]
            base = first.setdefault(self.memory[number], number)
            if base != number:
                out = self.define(value, value)
                self.steps.append({"op": "view", "out": out, "of": number, "base": base})
                number = first[out["id"]] = self.memory[out["id"]] = out["id"]
            outputs.append(number)
        return outputs

    def _empty(self, node: Node) -> Data | None:
        if not node.inputs:
            return {"op": "empty", "out": self.define(node.output)}
        return self._alias(node)

    def _alias(self, node: Node) -> Data | None:
        (source,), out, offset = node.inputs, node.output, node.attrs.get("offset", 0)
        if (source.shape, source.strides, offset) == (out.shape, out.strides, 0):
            self.rename(out, source)
            return None
        of = self.numbers[source]
        return {"op": "alias", "out": self.define(out, source), "of": of, "offset": plain(offset)}

    def _global(self, node: Node) -> Data:
        return {"op": "global", "out": self.define(node.output), "key": node.attrs["key"]}

    def _size(self, node: Node) -> Data:
        return {"op": "size", "out": self.define(node.output)}

    def _free(self, node: Node) -> Data | None:
        numbers = [self.numbers[value] for value in node.inputs]
        for number in numbers:
            self.holders[number] -= 1
        dead = [number for number in dict.fromkeys(numbers) if not self.holders[number]]
        return {"op": "free", "values": dead} if dead else None

    def _launch(self, node: Node) -> Data:
        for result, destination in zip(
            node.outputs, node.inputs[-len(node.outputs) :], strict=True
        ):
            self.rename(result, destination)
            self.overwritten[self.memory[self.numbers[result]]] = None
        step = {"op": "launch", "operands": [self.numbers[value] for value in node.inputs]}
        return {**plain(node.attrs), **step, "source": source_of(node.loc)}

    def _bucket(self, node: Node) -> None:
        self.rename(node.output, node.inputs[-1])

    def _start(self, node: Node) -> Data:
        attrs, kind = node.attrs, table.COLLECTIVES[node.attrs["kind"]]
        self.overwritten[self.memory[self.numbers[node.inputs[-1]]]] = None
        kwargs = {key: attrs[key] for key in ("group", *kind.attributes)}
        kwargs |= {"direct": "direct" in attrs} if kind.may_be_direct else {}
        step = self._helper(attrs["kind"], node.inputs, node.outputs, **kwargs)
        return step | ({"only_for": list(attrs["only_for"])} if "only_for" in attrs else {})

    def _wait(self, node: Node) -> Data:
        self.rename(node.output, node.inputs[-1])
        return self._helper("wait", node.inputs[:1], [])

    def _assume(self, node: Node) -> Data:
        return self._helper("assume", [], [], facts=node.attrs["sizes"])

    def _helper(self, name: str, inputs: list[Value], outputs: list[Value], **kwargs: Any) -> Data:
        """A call of a function in `runtime.collectives`."""
        attrs = {
            "target": f"remelt.{name}",
            "args": [Tagged("operand", i) for i in range(len(inputs))],
            "kwargs": {key: _with_tagged_sizes(data) for key, data in kwargs.items()},
        }
        return self._calling(attrs, inputs, [self.define(x) for x in outputs])

    def _call(self, node: Node) -> Data:
        outs = [self.define(x, *node.destinations) | self._doubts(x) for x in node.outputs]
        return self._calling(node.attrs, node.inputs, outs)

    def _doubts(self, result: Value) -> Data:
        """What to do if a call's result is not as it was traced."""
        if result in self.opaque:
            return {"mismatch": "keep" if result in self.graph.saved else "ignore"}
        if self.graph.name == "backward":
            return {"mismatch": "convert"}
        has_written = any(number < len(self.graph.inputs) for number in self.overwritten)
        is_early = self.graph.name == "forward" and not (self.has_effects or has_written)
        return {"mismatch": "restart"} if is_early else {}

    def _calling(self, attrs: dict[str, Any], inputs: list[Value], outs: list[Data]) -> Data:
        writes = attrs.get("writes", ())
        return {
            "op": "call",
            "target": attrs["target"],
            "is_library": table.is_library(attrs["target"]),
            "args": plain(attrs["args"]),
            "kwargs": plain(attrs.get("kwargs", {})),
            "operands": [self.numbers[value] for value in inputs],
            "outs": outs,
            "results": list(attrs.get("results", range(len(outs) - len(writes)))),
            "writes": list(writes),
        } | ({"columns": attrs["columns"]} if "columns" in attrs else {})
