"""Writes a host program as the launch plan that `runtime.plans.plan` describes."""

from collections.abc import Container, Mapping
from typing import Any

from torch_mlir import ir

from ..dialects import ops, sizes, table
from ..dialects.graph import Graph, Node, Tagged, Value
from ..dialects.sizes import Expr, Size
from ..runtime.plans.program import launches
from ..transforms.analysis import aliases, peak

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


def plan_of(graph: Graph, checks_arguments: bool, opaque: Container[Value] = ()) -> Data:
    """The `opaque` values need not be as they were traced."""
    return _Planner(graph, opaque).plan(checks_arguments)


def budget_of(fused: Mapping[str, Graph], plans: Mapping[str, Data]) -> Data:
    """What the forward checks. `fused` are all functions of the module, with planned memory."""
    forward = fused["forward"]
    results = (x for x in forward.results if x.is_tensor)
    known = (x.numel * x.dtype.bytes for x in results if not sizes.depend_on_data(x.numel))
    return {
        "bytes": forward.budget,
        "results": plain(sum(known, start=0)),
        "peaks": plain(peak.for_any_sizes(*fused.values())),
        "workspace": peak.workspace((x.get("workspace", 0) for x in launches(plans)), threads=1),
        "has_backward": "backward" in fused,
        "saved": forward.saved_count,
    }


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
        place = {"device": value.device} if value.device else {}
        return {"id": number, "dtype": value.dtype.torch, **geometry, **place}

    def rename(self, value: Value, same: Value) -> None:
        self.numbers[value] = self.numbers[same]
        self.holders[self.numbers[same]] += 1

    def plan(self, checks_arguments: bool) -> Data:
        graph = self.graph
        inputs = [self.define(value) | {"is_checked": checks_arguments} for value in graph.inputs]
        returned = {self.numbers[x] for x in map(aliases.base, graph.outputs) if x.node is None}
        for number in returned:
            self.holders[number] += 1
        for node in graph.nodes:
            self.has_effects |= node.has_effects and not isinstance(node, ops.Free)
            if step := self._step(node):
                self.steps.append(step)
        outputs = self._outputs(returned)
        overwritten = [number for number in self.overwritten if number < len(inputs)]
        return {
            "name": graph.name,
            "inputs": inputs,
            "steps": self.steps,
            "outputs": outputs,
            "overwritten": overwritten,
            "assumes": [str(n) for node in graph.all(ops.Assume) for n in node.sizes],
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

    def _step(self, node: Node) -> Data | None:
        """What the runtime does for an operation of the host, if anything."""
        match node:
            case ops.Empty() if not node.reused:
                return {"op": "empty", "out": self.define(node.output)}
            case ops.Empty() if node.offset is not None:
                place = {"arena": self.numbers[node.inputs[0]], "offset": plain(node.offset)}
                return {"op": "empty", "out": self.define(node.output), **place}
            case ops.Empty():
                return self._alias(node.inputs[0], node.output, 0)
            case ops.Alias():
                return self._alias(node.input, node.output, node.offset)
            case ops.Global():
                return {"op": "global", "out": self.define(node.output), "key": node.key}
            case ops.Size():
                return {"op": "size", "out": self.define(node.output)}
            case ops.Free():
                return self._free(node)
            case ops.Launch():
                return self._launch(node)
            case ops.Call():
                outs = [self.define(x, *node.destinations) | self._doubts(x) for x in node.outputs]
                return self._call(node, outs)
            case ops.Bucket():
                self.rename(node.output, node.inputs[-1])
                return None
            case ops.Start():
                return self._start(node)
            case ops.Wait():
                self.rename(node.output, node.inputs[-1])
                return self._helper("wait", [node.token], [])
            case ops.Assume():
                return self._helper("assume", [], [], facts=node.sizes)
        raise TypeError(f"the host cannot run 'melt.{node.op}'")

    def _alias(self, source: Value, out: Value, offset: Size) -> Data | None:
        if (source.shape, source.strides, offset) == (out.shape, out.strides, 0):
            self.rename(out, source)
            return None
        of = self.numbers[source]
        return {"op": "alias", "out": self.define(out, source), "of": of, "offset": plain(offset)}

    def _free(self, node: Node) -> Data | None:
        numbers = [self.numbers[value] for value in node.inputs]
        for number in numbers:
            self.holders[number] -= 1
        dead = [number for number in dict.fromkeys(numbers) if not self.holders[number]]
        return {"op": "free", "values": dead} if dead else None

    def _launch(self, node: ops.Launch) -> Data:
        for result, destination in zip(node.outputs, node.destinations, strict=True):
            self.rename(result, destination)
            self.overwritten[self.memory[self.numbers[result]]] = None
        declared = {key: data for key, data in node.attrs.items() if key in node.attributes}
        step = {"op": "launch", "operands": [self.numbers[value] for value in node.inputs]}
        return {**plain(declared), **step, "source": source_of(node.loc)}

    def _start(self, node: ops.Start) -> Data:
        self.overwritten[self.memory[self.numbers[node.inputs[-1]]]] = None
        kwargs = {key: node.attrs[key] for key in ("group", *node.collective.attributes)}
        if node.collective.may_be_direct:
            kwargs["direct"] = node.direct
        step = self._helper(node.kind, node.inputs, node.outputs, **kwargs)
        if node.only_for is not None:
            step["only_for"] = list(node.only_for)
        return step

    def _helper(self, name: str, inputs: list[Value], outputs: list[Value], **kwargs: Any) -> Data:
        """A call of a function in `runtime.collectives`."""
        args = tuple(Tagged("operand", i) for i in range(len(inputs)))
        for key, data in kwargs.items():
            if isinstance(data, tuple):
                kwargs[key] = [{"size": str(size)} for size in data]
        call = ops.Call(inputs, [], target=f"remelt.{name}", args=args, kwargs=kwargs)
        return self._call(call, [self.define(x) for x in outputs])

    def _doubts(self, result: Value) -> Data:
        """What to do if a call's result is not as it was traced."""
        if result in self.opaque:
            return {"mismatch": "keep" if result in self.graph.saved else "ignore"}
        if self.graph.name == "backward":
            return {"mismatch": "convert"}
        has_written = any(number < len(self.graph.inputs) for number in self.overwritten)
        is_early = self.graph.name == "forward" and not (self.has_effects or has_written)
        return {"mismatch": "restart"} if is_early else {}

    def _call(self, node: ops.Call, outs: list[Data]) -> Data:
        if node.target == table.STORE:
            self.overwritten[self.memory[self.numbers[node.inputs[0]]]] = None
        returned = range(len(outs) - len(node.writes)) if node.results is None else node.results
        step = {
            "op": "call",
            "target": node.target,
            "is_library": node.is_library,
            "args": plain(node.args),
            "kwargs": plain(node.kwargs),
            "operands": [self.numbers[value] for value in node.inputs],
            "outs": outs,
            "results": list(returned),
            "writes": list(node.writes),
        }
        return step | ({"columns": node.columns} if node.columns else {})
