"""Runs a batch of blocks, one basic block at a time for all the threads that have reached it.

A register is an array over the whole batch. Where only some threads run, the basic block gathers
their part of the registers that it reads, works on short arrays, and scatters what it leaves.
"""

import functools

import numpy as np

from ..launchers.driver import Dim3
from .errors import KernelFault, Violation
from .instructions.isa import Array, unsigned
from .program import Block, Kernel, Registers
from .threads import Threads

Mask = Array | None  # None stands for every thread of the batch


class Machine:
    def __init__(self, kernel: Kernel, threads: Threads, grid: Dim3, block: Dim3, first: int):
        self.kernel, self.threads, self.layout = kernel, threads, threads.layout
        self.grid, self.block, self.first = grid, block, first
        self.pending: dict[int, Mask] = {0: None}  # the threads that are at each basic block
        self.registers: Registers = [threads, *kernel.registers[1:]]
        for name, slot in kernel.special.items():
            self.registers[slot] = self._special(name)

    def _special(self, name: str) -> Array:
        if name in self.layout.special:
            return self.layout.special[name]
        kind, axis = name[:-2], "xyz".index(name[-1])
        if kind != "%ctaid":
            return np.array([(self.block if kind == "%ntid" else self.grid)[axis]], "u4")
        blocks = self.first + np.arange(self.layout.blocks)
        index = np.unravel_index(blocks, self.grid[::-1])[2 - axis].astype("u4")
        return index[:1] if (index == index[0]).all() else index.repeat(self.layout.block_size)

    def run(self, limit: int) -> None:
        """Run until every thread has exited, or `limit` basic blocks have run."""
        for _ in range(limit):
            if not self.pending:
                return
            index, mask = self._take_next()
            block = self.kernel.blocks[index]
            flag = self._run(block, mask)
            if flag is None or flag.all():
                self._send(block.successors[:1], mask)
            elif not flag.any():
                self._send(block.successors[1:], mask)
            else:
                taken = flag
                if mask is not None:
                    taken = mask.copy()
                    taken[self.threads.running] = flag
                self._send(block.successors[:1], taken)
                self._send(block.successors[1:], ~taken if mask is None else mask & ~taken)
        raise KernelFault(f"kernel '{self.kernel.name}' still runs after {limit} basic blocks")

    def _send(self, successor: list[int], mask: Mask) -> None:
        for index in successor:
            if (waiting := self.pending.get(index)) is not None:
                mask = waiting | mask
                mask = None if mask.all() else mask
            self.pending[index] = mask

    def _take_next(self) -> tuple[int, Mask]:
        """The earliest basic block with threads that can go on."""
        for index in sorted(self.pending):
            block, mask = self.kernel.blocks[index], self.pending[index]
            if mask is None or not block.waits or len(self.pending) == 1:
                return index, self.pending.pop(index)
            ready = self._ready(index, mask)
            if ready.any():
                self.pending[index] = mask & ~ready
                if np.array_equal(ready, mask):
                    del self.pending[index]
                return index, ready
        raise self._divergence(*min(self.pending.items()))

    def _ready(self, index: int, mask: Array) -> Array:
        """Those of `mask` whose block, or whose named lanes, have all arrived or exited."""
        layout, block = self.layout, self.kernel.blocks[index]
        elsewhere = {i: m for i, m in self.pending.items() if i != index and m is not None}
        absent = functools.reduce(np.logical_or, elsewhere.values())
        if block.waits == "warp":
            members = self.registers[block.members].view("u4")
            ready: Array = mask & (layout.lanes_of(absent)[layout.warp] & members == 0)
            return ready
        ready = mask & ~layout.blocks_of(absent)
        if not ready.any():  # the absent may yet exit, but not by way of what the barrier guards
            for other in self.kernel.following(index) & elsewhere.keys():
                if other > index and (skipped := mask & layout.blocks_of(elsewhere[other])).any():
                    raise self._divergence(index, skipped)
        return ready

    def _divergence(self, index: int, mask: Mask) -> KernelFault:
        block = self.kernel.blocks[index]
        kind = "barrier" if block.waits == "block" else "warp operation"
        problem = f"divergent {kind}: other threads of the {block.waits} go on without it"
        return self._fault(problem, block.texts[0], 0 if mask is None else int(mask.argmax()))

    def _run(self, block: Block, mask: Mask) -> Array | None:
        if mask is None:
            self.threads.running = slice(None)
            return self._execute(block, self.registers)
        self.threads.running = running = np.flatnonzero(mask)
        registers, scratch = self.registers, self.registers.copy()
        for slot in block.reads:
            if scratch[slot].size > 1:
                scratch[slot] = scratch[slot].take(running)
        flag = self._execute(block, scratch)
        for slot in block.writes:
            old, new = unsigned(registers[slot]), unsigned(scratch[slot])
            registers[slot] = old.copy() if old.size > 1 else old.repeat(self.layout.count)
            registers[slot][running] = new
        return flag

    def _execute(self, block: Block, registers: Registers) -> Array | None:
        """Gives the condition of the block's branch, if it has one."""
        try:
            for step in block.steps:
                step(registers)
        except Violation as violation:
            thread = int(self.threads.ids[violation.position])
            raise self._fault(violation, block.texts[block.steps.index(step)], thread) from None
        return registers[block.condition].view("?") if block.condition else None

    def _fault(self, problem: str | Violation, text: str, thread: int) -> KernelFault:
        def coordinates(number: int, shape: Dim3) -> tuple[int, ...]:
            return tuple(int(n) for n in np.unravel_index(number, shape[::-1]))[::-1]

        block, within = divmod(thread, self.layout.block_size)
        who, where = coordinates(within, self.block), coordinates(self.first + block, self.grid)
        place = f"kernel '{self.kernel.name}', thread {who} of block {where}"
        return KernelFault(f"{problem}\n  at '{text}' in {place}")
