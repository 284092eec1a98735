"""Runs a whole `melt` function on the reference, with no kernel generated."""

import torch
from torch.utils import _pytree as pytree

from remelt.dialects import sizes
from remelt.dialects.graph import Tagged
from remelt.pipelines.check import generators, reference
from remelt.runtime import snapshots
from remelt.runtime.plans import calls


def evaluate(graph, arguments, constants):
    """The results of `graph`. It overwrites the arguments that it stores to."""
    with torch.no_grad():
        return _Host(constants).run(graph, arguments)


def _seeded(seed, stream, shape, dtype):
    generator = torch.Generator().manual_seed(hash((seed, stream)))
    return torch.rand(shape, dtype=dtype, generator=generator)


class _Host(reference.Interpreter):
    def __init__(self, constants):
        super().__init__({}, _seeded)
        self.constants = constants

    def run(self, graph, arguments):
        values = dict(zip(graph.inputs, arguments, strict=True))
        self.bind(graph.inputs, arguments)
        stores = []
        for node in graph.nodes:
            operands = [values[value] for value in node.inputs]
            if node.op == "store":
                stores.append((operands[0], operands[1].clone()))
            elif node.body is not None:
                results = self.run(node.body, operands[: len(node.body.inputs)])
                values.update(
                    zip(node.outputs, map(self.lay_out, results, node.outputs), strict=True)
                )
            else:
                values.update(zip(node.outputs, self.step(node, operands), strict=True))
        for argument, value in stores:
            argument.copy_(value)
        return [values[value] for value in graph.outputs]

    def step(self, node, operands):
        if node.role in ("memory", "host"):
            found = getattr(self, f"_{node.op}")(node, *operands)
        else:
            found = node.evaluate(self, *operands)
        return found if isinstance(found, list) else [found]

    def bind(self, values, actual):
        for value, data in zip(values, actual, strict=True):
            numbers = [data]
            if value.is_tensor:
                numbers = [*data.shape, *(data.stride() if data.layout == torch.strided else ())]
            for size, number in zip(value.type_sizes, numbers, strict=False):
                if name := sizes.as_symbol(size):
                    self.symbols.setdefault(name, number)

    def lay_out(self, x, value, fresh=False):
        strides = self.shape(value.strides)
        if x.layout != torch.strided or (x.stride() == strides and not fresh):
            return x
        return snapshots.copy(x, strides)

    def _place(self, node, x):
        return self.lay_out(x, node.output, fresh="owner" in node.attrs)

    def _alias(self, node, x):
        offset = x.storage_offset() + self.size(node.attrs["offset"])
        return x.as_strided(self.shape(node.output.shape), self.shape(node.output.strides), offset)

    def _draw(self, node):
        count = self.size(node.attrs["count"])
        return generators.draw(torch.default_generator, count, node.attrs.get("threshold"))

    def _global(self, node):
        return self.constants[node.attrs["key"]]

    def _size(self, node):
        return self.size(node.output.type_sizes[0])

    def _call(self, node, *given):
        operands, writes = list(given), node.attrs.get("writes", ())
        for i in writes:
            operands[i] = self.lay_out(operands[i], node.inputs[i], fresh=True)
        args = self.decode(node.attrs["args"], operands)
        kwargs = {k: self.decode(v, operands) for k, v in node.attrs.get("kwargs", {}).items()}
        results = pytree.tree_leaves(calls.resolve(node.attrs["target"])(*args, **kwargs))
        kept = node.attrs.get("results", range(len(node.outputs) - len(writes)))
        results = [results[i] for i in kept] + [operands[i] for i in writes]
        self.bind(node.outputs, results)
        pairs = zip(results, node.outputs, strict=True)
        return [self.lay_out(x, value) if value.is_tensor else x for x, value in pairs]

    def decode(self, data, operands):
        match data:
            case Tagged("operand", position):
                return operands[position]
            case Tagged("size", text):
                return self.size(sizes.parse(text))
            case Tagged("device", name):
                return torch.device("cpu" if name == "target" else name)
            case Tagged("complex", parts):
                return complex(*parts)
            case Tagged(_, name):
                return getattr(torch, name)
            case tuple():
                return [self.decode(item, operands) for item in data]
        return data
