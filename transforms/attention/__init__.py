from dataclasses import dataclass, replace

from ...dialects import ops
from ...dialects.builder import rewrite
from ...dialects.graph import Graph, Node, Value
from ..analysis import ordering
from ..base import GraphPass
from ..simplify import Simplify
from .chains import Chains, NotAttention, join_reshapes
from .forming import Replacement, form


@dataclass(frozen=True)
class FormAttention(GraphPass):
    """Find attention that is written out, and keep its scores out of memory.

    It runs after `simplify`, on the joint function. All forms of attention arrive like this:

        %s = "melt.contract"(%q, %k)
        %l = pointwise work on %s, such as a scale, a bias and a mask
        %peak, %total = "melt.reduce"(%l) {kind = "softmax"}
        %o = "melt.contract"(exp(%l - %peak) / %total * %dropout, %v)
    becomes
        %o, %peak, %total = "melt.attention"(%q, %k, %v, ...) {softmax} ({ %l and %dropout })

    The products and the pointwise work that autograd has made for its backward become a second
    `melt.attention`, which forms the scores again. The mask of both is read off the logits: it is
    false where they are -inf, whatever the scores are.

    A chain stays as it is if anything else needs its scores or weights, if they are small, or if a
    GPU's tensor cores cannot take its operands. If it has a softmax, the `reason` of its first
    product says why.
    """

    name = "form-attention"

    def transform(self, graph: Graph) -> Graph:
        has_exp = any(node.fn == "exp" for node in graph.all(ops.Elementwise))
        if not (has_exp and graph.all(ops.Contract)):
            return graph
        circular: set[int] = set()  # the numbers of products whose chains have to stay
        while True:
            copy = rewrite(graph, join_reshapes)  # which may yet have to be given up
            replacements = _replacements(copy, circular)
            result = _replaced(copy, list(replacements.values()))
            later = ordering.reverse(ordering.dependences(result))
            order = ordering.sort(result.nodes, later)
            if len(order) == len(result.nodes):
                result.nodes = order
                result.prune()
                # A result that has become narrow leaves a pair of casts behind.
                return Simplify().transform(result) if graph.target.is_gpu else result
            circular.update(n for n, each in replacements.items() if _is_circular(each, later))


def _replacements(graph: Graph, circular: set[int]) -> dict[int, Replacement]:
    """By the number of each chain's first product."""
    chains, found = Chains(graph), {}
    for number, product in enumerate(graph.all(ops.Contract)):
        try:
            if chain := chains.starting_at(product):
                if number in circular:
                    raise NotAttention("as one kernel it would need its own result")
                found[number] = form(chain)
                chains.take(chain)
        except NotAttention as refusal:
            product.reason = str(refusal)
    return found


def _replaced(graph: Graph, replacements: list[Replacement]) -> Graph:
    """Its nodes are not yet in order, and may have none."""
    values: dict[Value, Value] = {}
    inserted: dict[Node, list[Node]] = {}
    for each in replacements:
        values |= each.values
        inserted |= each.nodes
    nodes = [new for node in graph.nodes for new in (*inserted.get(node, ()), node)]
    for node in nodes:
        node.inputs = [values.get(value, value) for value in node.inputs]
    return replace(graph, nodes=nodes, outputs=[values.get(x, x) for x in graph.outputs])


def _is_circular(replacement: Replacement, later: dict[Node, list[Node]]) -> bool:
    """Whether a new node follows itself. Every cycle has one, since the old nodes had an order."""
    new = (node for nodes in replacement.nodes.values() for node in nodes)
    return any(node in ordering.reachable(later[node], later.__getitem__) for node in new)
