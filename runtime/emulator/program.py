"""Decodes a kernel into basic blocks, each a list of closures over a list of registers."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import setitem
from typing import Any

import numpy as np

from . import syntax
from .errors import InvalidPtx

# The `*_ops` modules add their rows to the table in `isa`.
from .instructions import (  # noqa: F401
    copy_ops,
    float_ops,
    group_ops,
    integer_ops,
    isa,
    legality,
    matrix_ops,
    memory_ops,
)
from .instructions.isa import DTYPES, Array, Semantics
from .memory import MAX_ACCESS
from .races import WARP
from .threads import Site

Registers = list[Any]  # arrays, but for the first, which is the running `Threads`
Step = Callable[[Registers], None]
_Operand = tuple[int, np.dtype[Any]]  # a register, and how to view it

SPECIAL = ["%laneid", *(f"%{r}.{a}" for r in ("tid", "ntid", "ctaid", "nctaid") for a in "xyz")]
_GAP = 64  # bytes left between variables, so that running off one is noticed


@dataclass(eq=False)
class Block:
    """A basic block. Each step is one instruction, and a register is its index."""

    steps: list[Step] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    reads: list[int] = field(default_factory=list)  # registers whose incoming values it needs
    writes: list[int] = field(default_factory=list)  # registers that it sets for later blocks
    waits: str = ""  # for which threads its first step waits
    members: int = 0  # the register with the lane mask, if that is for a warp
    condition: int = 0  # the register that chooses between two successors
    successors: list[int] = field(default_factory=list)  # if true, if false; none to exit


@dataclass
class _Operation:
    semantics: Semantics
    results: list[str]
    operands: list[str]
    text: str


@dataclass(eq=False)
class _Draft:
    """A block while registers still have names."""

    position: int
    operations: list[_Operation] = field(default_factory=list)
    guard: str = ""
    successors: list["_Draft"] = field(default_factory=list)
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    live_out: set[str] = field(default_factory=set)


class Kernel:
    """`blocks` are in an order in which running the earliest first lets threads reconverge."""

    def __init__(self, module: syntax.Module, name: str, data: Mapping[str, Array]) -> None:
        self.data = data  # the memory of the module's global variables
        flat = syntax.Flattened(module, name)
        self.name, self.directives = name, module.functions[name].directives
        self.registers: Registers = [None]  # as a launch begins
        self.granule = MAX_ACCESS  # the narrowest access to shared memory
        self.loads_non_coherently = any(".nc" in i.mnemonic for i in flat.code)
        self._capability = module.target
        self._types = flat.types | dict.fromkeys(SPECIAL, "u32")
        self._slots: dict[Any, int] = {}
        self._spare: list[int] = []
        self._addresses = {symbol: x.ctypes.data for symbol, x in data.items()} | {"WARP_SZ": WARP}
        named = {item for i in flat.code for operand in i.operands for item in operand}
        variables = {n: v for n, v in module.variables.items() if n in named} | flat.variables
        self.ranges = {
            s: self._lay_out(variables.values(), s) for s in ("param", "local", "shared")
        }
        self.static_shared = sum(size for _, size in self.ranges["shared"])
        self.dynamic_start = -(-max(map(sum, self.ranges["shared"]), default=0) // 128) * 128 + 128
        for variable in variables.values():
            if variable.space == "shared" and not variable.size:
                self._addresses[variable.name] = self.dynamic_start
        drafts = _keep_loops_together(_reverse_postorder(self._split(flat.code)))
        _find_live_registers(drafts)
        order = {draft: index for index, draft in enumerate(drafts)}
        self.blocks = [self._assemble(draft, order) for draft in drafts]
        self.special = {name: self._slots[name] for name in SPECIAL if name in self._slots}

    def bound(self, directive: str) -> list[int]:
        """The numbers of a directive such as `.maxntid`, if the kernel has it."""
        match = re.search(rf"\.{directive}\s+([\d,\s]+)", self.directives)
        return [int(n) for n in match[1].split(",")] if match else []

    def following(self, index: int) -> set[int]:
        """The basic blocks with instructions that a thread may run after this one."""
        reached, work = set[int](), [index]
        while work:
            fresh = set(self.blocks[work.pop()].successors) - reached
            reached |= fresh
            work += fresh
        return {other for other in reached if self.blocks[other].steps}

    def _lay_out(self, variables: Iterable[syntax.Variable], space: str) -> list[tuple[int, int]]:
        ranges, end = [], 0
        for variable in variables:
            if variable.space == space and variable.size:
                start = self._addresses[variable.name] = end + -end % variable.align
                ranges.append((start, variable.size))
                end = start + variable.size + (0 if space == "param" else _GAP)
        return ranges

    def _split(self, code: Sequence[syntax.Instruction]) -> _Draft:
        """Cut `code` at labels and branches, and before each instruction that waits."""
        targets = {i.operands[0][0]: _Draft(n) for n, i in enumerate(code) if i.mnemonic == "label"}
        entry = current = _Draft(-1)
        for position, instruction in enumerate(code):
            mnemonic, operands, _, guard = instruction
            if mnemonic == "exit":
                current = _Draft(position)
            elif mnemonic == "label":
                current.successors = [targets[operands[0][0]]]
                current = targets[operands[0][0]]
            elif mnemonic == "bra":
                target, following = targets.get(operands[0][0]), _Draft(position)
                if target is None or (guard and self._types.get(guard.lstrip("!")) != "pred"):
                    raise InvalidPtx(f"unknown label or predicate in '{instruction.text}'")
                both = [following, target] if guard.startswith("!") else [target, following]
                current.guard, current.successors = guard.lstrip("!"), both if guard else [target]
                current = following
            else:
                operation = _operation(instruction)
                legality.require_legal(mnemonic, self._capability)
                if operation.semantics.waits and current.operations:
                    current.successors = [_Draft(position)]
                    current = current.successors[0]
                current.operations.append(operation)
        return entry

    def _slot(self, name: str) -> int:
        if name not in self._slots:
            self._slots[name] = len(self.registers)
            # All bits are set until it is written. LLVM moves such undefined values around.
            type_ = "pred" if self._types[name] == "pred" else f"b{isa.bits(self._types[name])}"
            self.registers.append(isa.literal("-1", type_))
        return self._slots[name]

    def _constant(self, text: str, type_: str) -> int:
        if (text, type_) not in self._slots:
            self._slots[text, type_] = len(self.registers)
            self.registers.append(isa.literal(str(self._addresses.get(text, text)), type_))
        return self._slots[text, type_]

    def _assemble(self, draft: _Draft, order: Mapping[_Draft, int]) -> Block:
        """A value that dies in its block takes a spare register, which keeps few arrays alive."""
        block = Block(successors=[order[successor] for successor in draft.successors])
        lasting = draft.reads | draft.live_out | {draft.guard}
        last_use = {
            name.lstrip("!"): n
            for n, operation in enumerate(draft.operations)
            for name in (*operation.operands, *operation.results)
        }
        borrowed: dict[str, int] = {}

        def place(name: str) -> int:
            if name in lasting and name != "_":
                return self._slot(name)
            if name not in borrowed:
                if not self._spare:
                    self._spare.append(len(self.registers))
                    self.registers.append(None)
                borrowed[name] = self._spare.pop()
            return borrowed[name]

        for n, operation in enumerate(draft.operations):
            semantics, names = operation.semantics, [o.lstrip("!") for o in operation.operands]
            try:
                operands = [
                    place(name) if name in self._types else self._constant(name, type_)
                    for name, type_ in zip(names, semantics.operands, strict=True)
                ]
                fn, views = _adapted(operation, self._types)
            except InvalidPtx as error:
                raise InvalidPtx(f"{error}, in '{operation.text}'") from None
            targets = [place(name) for name in operation.results]
            site = (draft.position + n, operation.text) if semantics.stateful else None
            block.steps.append(_step(fn, targets, list(zip(operands, views, strict=True)), site))
            block.texts.append(operation.text)
            if semantics.waits:
                block.waits, block.members = semantics.waits, operands[-1]
            self.granule = min(self.granule, semantics.shared_access or MAX_ACCESS)
            for name in (*names, *operation.results):
                if last_use[name] == n and name in borrowed:
                    self._spare.append(borrowed.pop(name))
        block.condition = self._slot(draft.guard) if draft.guard else 0
        block.reads = [self._slot(name) for name in draft.reads if name in self._types]
        block.writes = [self._slot(name) for name in draft.writes & draft.live_out - {"_"}]
        return block


def _operation(instruction: syntax.Instruction) -> _Operation:
    semantics = isa.lookup(instruction.mnemonic, tuple(map(len, instruction.operands)))
    groups = list(instruction.operands)
    implicit = ["%carry"] if semantics.writes_carry else []
    has_results = len(semantics.results) > len(implicit)
    results = [*groups.pop(0), *implicit] if has_results and groups else implicit
    operands = [item for group in groups for item in group]
    if semantics.reads_carry:
        operands.append("%carry")
    if (len(results), len(operands)) != (len(semantics.results), len(semantics.operands)):
        raise InvalidPtx(f"wrong number of operands in '{instruction.text}'")
    return _Operation(semantics, results, operands, instruction.text)


def _reverse_postorder(entry: _Draft) -> list[_Draft]:
    finished, seen, stack = [], {entry}, [entry]
    while stack:
        fresh = [successor for successor in stack[-1].successors if successor not in seen]
        if fresh:  # the later one first, so that the order stays near that of the text
            stack.append(max(fresh, key=lambda draft: draft.position))
            seen.add(stack[-1])
        else:
            finished.append(stack.pop())
    return finished[::-1]


def _keep_loops_together(drafts: Sequence[_Draft]) -> list[_Draft]:
    """Move what follows a loop behind all of it, so that a thread that leaves early waits there."""
    rank = {draft: index for index, draft in enumerate(drafts)}
    predecessors: dict[_Draft, list[_Draft]] = {draft: [] for draft in drafts}
    for draft in drafts:
        for successor in draft.successors:
            predecessors[successor].append(draft)
    headers: dict[_Draft, list[int]] = {draft: [] for draft in drafts}  # the outermost first
    for header in drafts:
        body, work = set[_Draft](), [header]
        while work:
            fresh = {p for p in predecessors[work.pop()] if rank[p] >= rank[header]} - body
            body |= fresh
            work += fresh
        for draft in body:
            headers[draft].append(rank[header])
    return sorted(drafts, key=lambda draft: [*headers[draft], rank[draft]])


def _find_live_registers(drafts: Sequence[_Draft]) -> None:
    for draft in drafts:
        for operation in draft.operations:
            names = {name.lstrip("!") for name in operation.operands}
            draft.reads |= names - draft.writes
            draft.writes.update(operation.results)
        draft.reads |= {draft.guard} - draft.writes
    written = set().union(*(draft.writes for draft in drafts))
    live_in = {draft: draft.reads & written for draft in drafts}
    is_changing = True
    while is_changing:
        is_changing = False
        for draft in reversed(drafts):
            before = len(draft.live_out)
            draft.live_out.update(*(live_in[successor] for successor in draft.successors))
            if len(draft.live_out) != before:
                live_in[draft] |= draft.live_out - draft.writes
                is_changing = True


def _adapted(
    operation: _Operation, types: Mapping[str, str]
) -> tuple[Callable[..., Any], list[np.dtype[Any]]]:
    """The function and the views of its operands, given the registers' declared types.

    A load, store or conversion may use a register wider than its type, and a predicate be negated.
    """
    semantics = operation.semantics
    views = [DTYPES[type_] for type_ in semantics.operands]
    before: dict[int, Callable[[Array], Array]] = {}
    after: dict[int, str] = {}
    first = 1 if semantics.stateful else 0  # the position of the first operand, after the threads

    def width(name: str, type_: str) -> int:
        if types.get(name) not in DTYPES:
            raise InvalidPtx(f"'{name}' is not a declared register of a known type")
        held, wanted = DTYPES[types[name]].itemsize, DTYPES[type_].itemsize
        fits = held == wanted or (semantics.converts and (held > wanted or type_ == "address"))
        is_mixed = {types[name][0], type_[0]} in ({"f", "s"}, {"f", "u"})
        if not fits or is_mixed or (types[name] == "pred") != (type_ == "pred"):
            raise InvalidPtx(f"'{name}' is {types[name]}, but {type_} is needed")
        return held

    for i, (name, type_) in enumerate(zip(operation.operands, semantics.operands, strict=True)):
        if name.startswith("!"):
            width(name[1:], type_)
            before[first + i] = np.invert
        elif name in types and (held := width(name, type_)) != views[i].itemsize:
            before[first + i] = functools.partial(_resized, dtype=views[i])
            views[i] = np.dtype(f"i{held}")
    for i, (name, type_) in enumerate(zip(operation.results, semantics.results, strict=True)):
        if name in SPECIAL:
            raise InvalidPtx(f"'{name}' cannot be written")
        if name != "_" and (held := width(name, type_)) != DTYPES[type_].itemsize:
            after[i] = f"u{held}"

    def fn(*values: Any) -> Any:
        found = semantics.fn(*(before[i](v) if i in before else v for i, v in enumerate(values)))
        if len(semantics.results) == 1:
            return _extended(found, after[0]) if after else found
        return [_extended(v, after[i]) for i, v in enumerate(found)] if after else found

    if after and len(after) != len(semantics.results):
        raise InvalidPtx("the registers of a vector differ in width")
    return fn if before or after else semantics.fn, views


def _resized(value: Array, dtype: np.dtype[Any]) -> Array:
    return value.astype(f"i{dtype.itemsize}").view(dtype)


def _extended(value: Array, dtype: str) -> Array:
    return (value if value.dtype.kind == "i" else isa.unsigned(value)).astype(dtype)


def _step(
    fn: Callable[..., Any], targets: list[int], operands: list[_Operand], site: Site | None
) -> Step:
    """The common shapes of instruction run without loops."""

    def general(r: Registers) -> None:
        values = [r[slot].view(dtype) for slot, dtype in operands]
        if site:
            r[0].site = site
        found = fn(r[0], *values) if site else fn(*values)
        if len(targets) == 1:
            r[targets[0]] = found
        elif targets:
            for slot, value in zip(targets, found, strict=True):
                r[slot] = value

    match site, targets, operands:
        case None, [d], [(a, as_a)]:
            return lambda r: setitem(r, d, fn(r[a].view(as_a)))
        case None, [d], [(a, as_a), (b, as_b)]:
            return lambda r: setitem(r, d, fn(r[a].view(as_a), r[b].view(as_b)))
        case None, [d], [(a, as_a), (b, as_b), (c, as_c)]:
            return lambda r: setitem(r, d, fn(r[a].view(as_a), r[b].view(as_b), r[c].view(as_c)))
    return general
