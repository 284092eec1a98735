"""Parses PTX, and flattens a kernel into one list of instructions with its calls inlined."""

import itertools
import math
import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import InvalidPtx

_COMMENT = re.compile(r'"[^"\n]*"|//.*|/\*(?s:.*?)\*/')
_LINKAGE = r"(?:\.(?:visible|weak|extern|common)\s+)*"
_TOP_LEVEL = re.compile(
    r"\s*(?:\.target\s+sm_(?P<target>\d+).*|\.(?:version|file)\b.*|\.address_size\s+64"
    rf"|{_LINKAGE}\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"(?:\((?P<params>[^)]*)\))?(?P<directives>[^{;]*)(?P<opener>[{;])"
    r"|(?P<variable>[^;]+);)"
)
_VARIABLE = re.compile(
    rf"\s*{_LINKAGE}\.(?P<space>global|const|shared|local|param)\s+(?:\.align\s+(?P<align>\d+)\s+)?"
    r"\.(?P<type>[bsuf](?:8|16|32|64))\s+(?:\.ptr\s*(?:\.\w+\s+)??(?:\.align\s+\d+\s+)?)?"
    r"(?P<name>[\w$]+)\s*(?P<extents>(?:\[\d*\])*)\s*(?:=(?P<values>.*))?",
    re.DOTALL,
)
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|\.loc\b.*|([^;]*);|(\S+))")
_INSTRUCTION = re.compile(r"(?:@(!?[%\w$]+)\s+)?([a-z][\w.:]*)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s]+")
_REGISTERS = re.compile(r"\.reg\s*\.(pred|[a-z]+\d+(?:x2)?)\s+(.*)", re.DOTALL)
_RETURN = "@return"  # the label at the end of a function, which no PTX can name
_CONTROL_OPERANDS = {
    "bra": r"[\w$]+",
    "brx.idx": r"[%\w$]+,[\w$]+",
    "call": r"(\([\w$,]*\),)?[\w$]+(,\([\w$,]*\))?",
    "ret": "$",
    "exit": "$",
}


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    type: str
    align: int
    size: int  # in bytes; 0 for the dynamic shared array
    values: tuple[str, ...] = ()


@dataclass(frozen=True)
class Function:
    is_kernel: bool
    params: list[Variable]
    results: list[Variable]
    directives: str
    body: str


@dataclass
class Module:
    target: int = 0
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)


class Instruction(NamedTuple):
    """Each operand is a tuple: `{a, b}` and `a|b` have two items, `[a+4]` has `a` and `4`.

    A label has the mnemonic "label". Only a branch has a guard: others are branched around.
    """

    mnemonic: str
    operands: tuple[tuple[str, ...], ...]
    text: str = ""
    guard: str = ""  # a predicate, perhaps after "!"


def parse(ptx: str) -> Module:
    text = _COMMENT.sub(" ", ptx).rstrip()
    module, position = Module(), 0
    while position < len(text):
        match = _TOP_LEVEL.match(text, position)
        if not match:
            raise InvalidPtx(f"cannot read {text[position:].strip()[:60]!r}")
        position = match.end()
        if match["target"]:
            module.target = int(match["target"])
        elif match["variable"]:
            variable = _variable(match["variable"])
            module.variables[variable.name] = variable
        elif match["opener"] == "{":
            start, position = position, _closing_brace(text, position)
            lists = ((match[key] or "").split(",") for key in ("params", "results"))
            params, results = ([_variable(v) for v in each if v.strip()] for each in lists)
            is_kernel, body = match["kind"] == "entry", text[start : position - 1]
            function = Function(is_kernel, params, results, match["directives"], body)
            module.functions[match["name"]] = function
    if not module.target:
        raise InvalidPtx("the PTX has no '.target' directive")
    return module


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    raise InvalidPtx("a function lacks its closing brace")


def _variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text)
    if not match:
        raise InvalidPtx(f"unknown declaration {text.strip()[:60]!r}")
    width = int(match["type"][1:]) // 8
    count = math.prod(int(n or 0) for n in re.findall(r"\[(\d*)\]", match["extents"]))
    values = tuple(re.findall(r"[^\s,{}]+", match["values"] or ""))
    align, size = int(match["align"] or width), width * (count or len(values))
    return Variable(match["name"], match["space"], match["type"], align, size, values)


class Flattened:
    """A kernel without calls or scopes. Names from inner scopes get a unique suffix.

    The parameters of a call become local memory, which caller and callee share.
    """

    def __init__(self, module: Module, name: str) -> None:
        self.module = module
        self.code: list[Instruction] = []
        self.types = {"%carry": "u32", "%case": "pred", "%message": "u64"}  # of registers
        self.variables = {variable.name: variable for variable in module.functions[name].params}
        self._serial = itertools.count()
        self._tables: dict[str, list[str]] = {}  # of jumps, by their labels
        self._expand((name,), {})
        self.code.append(Instruction("exit", ()))

    def _expand(self, stack: tuple[str, ...], arguments: dict[str, str]) -> None:
        statements = _STATEMENT.findall(self.module.functions[stack[-1]].body)
        suffix = f"@{next(self._serial)}" if stack[1:] else ""
        labels = {label: label + suffix for _, label, _, _ in statements if label}
        labels[_RETURN] = _RETURN + suffix
        scope, suffixes = ChainMap(arguments | labels), [suffix]
        for brace, label, text, junk in statements:
            if junk or (brace == "}" and len(suffixes) == 1):
                raise InvalidPtx(f"cannot read {(junk or brace)[:60]!r} in '{stack[-1]}'")
            if brace == "{":
                scope = scope.new_child()
                suffixes.append(f"@{next(self._serial)}")
            elif brace == "}":
                scope = scope.parents
                suffixes.pop()
            elif label:
                self._emit("label", labels[label])
            elif text.startswith(".branchtargets"):
                names = re.findall(r"[\w$]+", text)[1:]
                self._tables[self.code.pop().operands[0][0]] = [labels.get(n, n) for n in names]
            elif text.startswith("."):
                scope.update({n: n + suffixes[-1] for n in self._declare(text, suffixes[-1])})
            elif text:
                self._instruction(text, scope if scope.maps[1:] else scope.maps[0], stack)
        self._emit("label", labels[_RETURN])

    def _emit(self, mnemonic: str, *operands: str, guard: str = "") -> None:
        self.code.append(Instruction(mnemonic, tuple((o,) for o in operands), mnemonic, guard))

    def _declare(self, text: str, suffix: str) -> list[str]:
        if text.startswith(".pragma"):
            return []
        if match := _REGISTERS.fullmatch(text):
            found = re.findall(r"([%\w$]+)(?:<(\d+)>)?", match[2])
            names = [f"{base}{i}" for base, n in found for i in (range(int(n)) if n else [""])]
            self.types.update((name + suffix, match[1]) for name in names)
            return names
        v = _variable(text)
        space = "local" if v.space == "param" else v.space
        self.variables[v.name + suffix] = Variable(v.name + suffix, space, v.type, v.align, v.size)
        return [v.name]

    def _instruction(self, text: str, scope: Mapping[str, str], stack: tuple[str, ...]) -> None:
        match = _INSTRUCTION.fullmatch(text)
        if not match:
            raise InvalidPtx(f"cannot read {text[:60]!r} in '{stack[-1]}'")

        def resolve(name: str) -> str:
            return "!" + resolve(name[1:]) if name[:1] == "!" else scope.get(name, name)

        guard, mnemonic = resolve(match[1] or ""), match[2]
        operands = tuple(tuple(map(resolve, _items(o))) for o in _OPERAND.findall(match[3]))
        text = " ".join(text.split())
        form = _CONTROL_OPERANDS.get(mnemonic.removesuffix(".uni"))
        if form and not re.fullmatch(form, "".join(match[3].split())):
            raise InvalidPtx(f"wrong operands in '{text}'")
        if mnemonic in ("bra", "bra.uni", "ret", "ret.uni"):
            self.code.append(Instruction("bra", operands or ((scope[_RETURN],),), text, guard))
            return
        if guard:
            skip = f"skip@{next(self._serial)}"
            self._emit("bra", skip, guard=guard[1:] if guard[0] == "!" else f"!{guard}")
        if mnemonic in ("call", "call.uni"):
            self._call(operands if match[3].startswith("(") else ((), *operands), stack)
        elif mnemonic in ("brx.idx", "brx.idx.uni") and operands[-1][0] in self._tables:
            for case, target in enumerate(self._tables[operands[-1][0]]):
                self._emit("setp.eq.u32", "%case", operands[0][0], str(case))
                self._emit("bra", target, guard="%case")
            self._emit("trap")
        else:
            if ".param" in mnemonic and any(self._is_local(n) for o in operands for n in o):
                mnemonic = re.sub(r"\.param(::func)?", ".local", mnemonic)
            self.code.append(Instruction(mnemonic, operands, text))
        if guard:
            self._emit("label", skip)

    def _is_local(self, name: str) -> bool:
        return name in self.variables and self.variables[name].space == "local"

    def _call(self, operands: tuple[tuple[str, ...], ...], stack: tuple[str, ...]) -> None:
        results, (name,), arguments = (*operands, ())[:3]
        if name == "__assertfail" and arguments:  # the driver's, which takes a message first
            self.code.append(Instruction("ld.local.u64", (("%message",), (arguments[0], "0"))))
            return self._emit("assertfail", "%message")
        callee = self.module.functions.get(name)
        if callee is None or name in stack:
            raise InvalidPtx(f"cannot call '{name}', which is undefined or recursive")
        if (len(results), len(arguments)) != (len(callee.results), len(callee.params)):
            raise InvalidPtx(f"a call does not match the parameters of '{name}'")
        formal = (variable.name for variable in (*callee.results, *callee.params))
        self._expand((*stack, name), dict(zip(formal, (*results, *arguments), strict=True)))


def _items(operand: str) -> list[str]:
    if operand[0] == "[":
        base, _, offset = operand[1:-1].partition("+")
        return [base.strip(), offset.strip() or "0"]
    if operand[0] in "{(":
        return operand[1:-1].replace(",", " ").split()
    return operand.split("|")
