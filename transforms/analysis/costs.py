"""What work costs on a function's target, and which of two ways to do it is the cheaper.

Time is counted in the time that reading one byte from memory takes. On a CPU, where writing one
takes 1.5 and an instruction 0.1, and for 1,000 elements of f32:

    storing a value and reading it back      4,000 * (1.5 + 1) = 10,000
    computing `exp` again, at 14 instructions    1,000 * 14 * 0.1 = 1,400

An operation declares its instructions, and the machine model has every rate and threshold. A pass
that only compares a size with one of its limits reads that from `CostModel.machine`.
"""

import math
from collections.abc import Iterable

from ...dialects import dtypes, ops, sizes, table
from ...dialects.graph import Graph, Node, Value
from ...dialects.machines import Cpu
from ...dialects.sizes import Size
from . import layout
from .iteration_space import LONGEST_CHAIN, Bands, IterationSpace, suits_slabs
from .layout import Layout


class CostModel:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.machine = graph, graph.target.machine

    def round_trip(self, value: Value) -> float:
        """The time to write it to memory and to read it back."""
        return self.graph.bytes(value) * (1 + self.machine.write_cost)

    def packed_round_trip(self, mask: Value) -> float:
        """The same with one bit for each element."""
        each = (1 + self.machine.write_cost) / 8 + self.machine.instruction_cost
        return self.graph.bytes(mask) * each

    def time(self, node: Node) -> float:
        """Of a call or a product, or what an operation adds to a kernel that has its operands."""
        graph = self.graph
        if isinstance(node, ops.Call | ops.Bilinear | ops.Attention):
            unread = node.captured if isinstance(node, ops.Attention) else ()  # at their full size
            traffic = sum(graph.bytes(x) for x in (*node.inputs, *node.outputs) if x not in unread)
            return traffic + self.flops(node) * self.machine.flop_cost
        if isinstance(node, ops.Reduce):  # another sweep over its operand
            return graph.bytes(node.input) / 2
        lookups = graph.bytes(node.output) / 4 if isinstance(node, ops.Gather) else 0
        instructions = graph.estimate(node.output.numel) * node.cost
        return instructions * self.machine.instruction_cost + lookups

    def flops(self, call: ops.Call | ops.Bilinear | ops.Attention) -> int:
        """Of a product, a convolution or attention."""
        if not isinstance(call, ops.Call) or call.flops:
            return self.graph.estimate(call.flops)
        estimate, tensors = self.graph.estimate, [x for x in call.inputs if x.rank >= 2]
        if not call.is_library or len(tensors) < 2:
            return 0
        if call.target in (*table.MATRIX_PRODUCTS, table.INTEGER_PRODUCT):
            return 2 * estimate(tensors[-2].numel * tensors[-1].shape[-1])
        is_backward = "backward" in call.target  # which takes the result's gradient first
        if call.target in table.CONVOLUTIONS:
            image, weight = tensors[0] if is_backward else call.output, tensors[-1]
            each = estimate(weight.numel) // max(estimate(weight.shape[0]), 1)
            return (4 if is_backward else 2) * estimate(image.numel) * each
        query, *others = tensors[1:] if is_backward else tensors
        key = others[0] if others else query
        return (10 if is_backward else 4) * estimate(query.numel * key.shape[-2])

    def scratch_bytes(self, node: Node) -> Size:
        """What a call may need while it runs, besides its operands and results."""
        if not isinstance(node, ops.Call) or not node.target.startswith("aten."):
            return 0
        tensors = [x for x in (*node.inputs, *node.outputs) if x.is_tensor]
        if node.target in table.CONVOLUTIONS:
            return self._convolution_scratch(node)
        if node.is_library or node.target == table.RETYPE:
            return 0
        # Many of ATen's operators work on a copy, or in a wider type, and then convert the result.
        return sum((x.numel * x.dtype.bytes for x in tensors), start=0)

    def _convolution_scratch(self, call: ops.Call) -> Size:
        """The library rearranges the weight, and builds its gradient in that form.

        oneDNN may rearrange the images too. Where it has no kernel, ATen unfolds an image.
        """
        *images, weight = (x for x in call.inputs if x.rank > 2)
        scratch = weight.numel * weight.dtype.bytes
        if not isinstance(self.machine, Cpu):
            return scratch
        if len(images) == 1:
            images.insert(0, call.output)
        result, image = images
        scratch += 2 * (result.numel + image.numel) * weight.dtype.bytes
        if weight.dtype is not dtypes.F32:
            is_transposed = call.args[7 if "backward" in call.target else 6]
            places = image if is_transposed else result
            count = places.shape[0] * sizes.product(places.shape[2:])
            scratch += count * sizes.product(weight.shape[1:]) * weight.dtype.bytes
        return scratch

    def largest_unnoticed_copy(self) -> int:
        """How many bytes a kernel may copy without that showing in the time of the function."""
        heavy = (
            *self.graph.all(ops.Call),
            *self.graph.all(ops.Bilinear),
            *self.graph.all(ops.Attention),
        )
        written = (x for node in heavy for x in node.outputs)
        return max(self.machine.quick_copy_bytes, sum(map(self.graph.bytes, written)) // 128)

    def is_worth_repeating(
        self, value: Value, instructions: int, reads: Iterable[tuple[Value, Layout | None]]
    ) -> bool:
        """Whether several kernels had better each compute `value` from `reads` than share it."""
        graph, machine, fetched = self.graph, self.machine, dict[Value, int]()
        for source, where in reads:
            count = graph.estimate(where.distinct if where else value.numel)
            total = fetched.get(source, 0) + count * source.dtype.bytes
            fetched[source] = min(total, graph.bytes(source))
        is_cheap = instructions <= machine.cheap_instructions
        return is_cheap and sum(fetched.values()) <= machine.repeated_traffic * graph.bytes(value)

    def lane_use(self, space: IterationSpace) -> float:
        """The share of a CPU's lanes that do work in such loops, where a reduction ends them."""
        machine, all_bands = self.machine, [space.rows or (), *(x.bands for x in space.splits)]
        extents = [bands[-1][0] for bands in all_bands if len(bands) > 1]
        if not isinstance(machine, Cpu) or not extents:
            return 1
        count = max(min(map(self.graph.estimate, extents)), 1)
        use = count / (-(-count // machine.lanes) * machine.lanes)
        is_static = all(isinstance(extent, int) for extent in extents)
        is_free = not space.packs_bits and space.fixed is None
        may_be_staged = is_static and is_free and all(x.may_be_guest for x in space.splits)
        return max(use, machine.staged_lane_use) if may_be_staged else use

    def scatter_lane_use(self, node: ops.Scatter) -> float:
        """Likewise. Lanes that may write to one place take turns."""
        machine, (shape, order) = self.machine, layout.iteration(self.graph, node)
        moving = [axis for axis in order if shape[axis] != 1]
        if not (isinstance(machine, Cpu) and moving and node.indices):
            return 1
        is_apart = sizes.symbol(f"d{moving[-1]}") in node.map
        return min((self.graph.estimate(shape[moving[-1]]) if is_apart else 1) / machine.lanes, 1)

    def nest_time(self, space: IterationSpace, work: int, values: Iterable[Value]) -> float:
        """Of loops that run so many instructions in all, and read or write those values."""
        arithmetic = work * self.machine.instruction_cost / self.lane_use(space)
        return math.hypot(arithmetic, sum(map(self.graph.bytes, values)))

    def is_worth_idle_lanes(self, value: Value, instructions: int, use: float) -> bool:
        """Whether a reader with that `use` of its lanes had better compute `value` than load it."""
        idle = self.graph.estimate(value.numel) * instructions * (1 / max(use, 1e-3) - 1)
        return (
            idle * self.machine.instruction_cost <= self.round_trip(value) + self.machine.nest_cost
        )

    def reduction_parts(self, node: ops.Reduce, is_spread: bool = False) -> Size | None:
        """Into how many parts a reduction is split to fill the machine, if at all.

        If its result `is_spread` over the operand again, one kernel may do both from the cache.
        """
        machine, bands = self.machine, IterationSpace.of(self.graph, node).rows or ()
        is_reduced = [each for _, each in bands]
        if not any(is_reduced):
            return None
        length = sizes.product(extent for extent, each in bands if each)
        rows, expected = self.graph.estimate(node.output.numel), self.graph.estimate(length)
        may_be_guest = len(bands) > 2 and len(node.outputs) == 1 and not is_spread
        if may_be_guest and (parts := self._slabs(bands, length)) is not None:
            return parts
        if is_reduced[-1]:
            if rows >= machine.few_rows or expected < 4 * machine.row_share:
                return None
            most = max(machine.enough_parts, expected // machine.largest_row_share)
            return min(expected // machine.row_share, most)
        if is_reduced.count(True) > 1 or expected < machine.few_columns:
            return None
        if isinstance(machine, Cpu) and is_spread:
            fills_machine = rows >= machine.enough_items * machine.light_registers * machine.lanes
            columns = self.graph.estimate(bands[-1][0])
            is_wide = (
                columns >= machine.long_run and 8 * columns * expected > machine.cached_matrix_bytes
            )
            if fills_machine and expected <= machine.longest_cached_column and not is_wide:
                return None
        return self._column_parts(length, machine.column_share)

    def _column_parts(self, length: Size, share: int) -> Size:
        parts = sizes.minimum(sizes.ceildiv(length, share), self.machine.enough_parts)
        return sizes.maximum(sizes.maximum(parts, sizes.ceildiv(length, LONGEST_CHAIN)), 1)

    def _slabs(self, bands: Bands, length: Size) -> Size | None:
        """The parts of a large reduction that a CPU runs as the guest of any nest."""
        machine, numel = self.machine, self.graph.estimate(sizes.product(n for n, _ in bands))
        if not isinstance(machine, Cpu) or numel < machine.parallel_work:
            return None
        parts = self._column_parts(length, 2 * machine.slab_share)
        return parts if suits_slabs(self.graph, bands, parts) else None

    def prefers_planar_weight_gradient(self, call: ops.Call) -> bool:
        """Whether a convolution's backward had better give the filter's gradient in NCHW."""
        prefers = isinstance(self.machine, Cpu) and self.machine.prefers_planar_weight_gradient
        if not prefers or "backward" not in call.target:
            return False
        *_, is_transposed, _, groups, wanted = call.args
        weight = call.inputs[-1]
        is_dense = not is_transposed and groups == 1 and weight.shape[2:] != (1, 1)
        is_plain = len(call.inputs) == 3 and len(call.outputs) == sum(wanted)
        return bool(is_dense and is_plain and wanted[1] and weight.dtype is dtypes.F32)
