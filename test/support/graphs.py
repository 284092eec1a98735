"""Builds small `melt` functions by hand, for the tests of analyses."""

from remelt.dialects import dtypes, ops
from remelt.dialects.builder import Builder
from remelt.dialects.graph import Graph, Tagged, Value

MIB = 1 << 20


def matrix():
    """Of 1 MiB."""
    return Value((512, 512), dtypes.F32)


class Function(Builder):
    """A function whose arguments are matrices. Nothing that it adds is merged with an equal."""

    def __init__(self, arguments=1, name="f", **attrs):
        super().__init__(Graph(name, [matrix() for _ in range(arguments)], attrs=attrs))
        self.arguments = self.graph.inputs

    def append(self, node):
        self.graph.nodes.append(node)
        return node.output if node.outputs else node

    def call(self, *inputs, target="aten.mm.default", **attributes):
        args = tuple(Tagged("operand", i) for i in range(len(inputs)))
        return self.append(ops.Call(inputs, [matrix()], target=target, args=args, **attributes))

    def kernel(self, x, into=None):
        work = ops.Elementwise([x.like()], [matrix()], fn="exp")
        body = Graph(inputs=work.inputs, nodes=[work], outputs=work.outputs)
        return self.append(ops.Fusion([x, into] if into else [x], [matrix()], body=body))

    def store(self, argument, value):
        return self.append(ops.Store([argument, value], []))

    def free(self, *values):
        return self.append(ops.Free(values, []))

    def start(self, x, kind="all_to_all"):
        return self.append(ops.Start([x], [Value((), dtypes.OBJECT)], kind=kind, group="0"))

    def wait(self, token):
        return self.append(ops.Wait([token], [matrix()]))

    def returning(self, *values):
        self.graph.outputs = list(values)
        return self.graph
