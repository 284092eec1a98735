"""Torch's private names, and our patches of torch, stand only in the two `torch_internals`."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import fx, nn

ROOT = Path(__file__).parents[1]
FOLDERS = ["tools", "frontend", "pipelines", "codegen", "transforms", "dialects", "runtime"]
FILES = [ROOT / "__init__.py", *(p for f in FOLDERS for p in sorted((ROOT / f).rglob("*.py")))]
INTERNALS = {  # each, and where its tests are
    "runtime/torch_internals.py": "test/runtime/test_torch_internals.py",
    "frontend/torch_internals/": "test/frontend/torch_internals/*.py",
}
# The private names of other libraries, as they are written.
OF_OTHER_LIBRARIES = {
    "llvm.ffi.lib._lock",  # llvmlite's, which a fork must hold
    "module._context",  # that of an llvmlite module
}
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}
TORCHS_OBJECTS = [torch.ones(1), nn.Module(), torch.ops.aten.add.Tensor, fx.Graph().output(0)]
TORCHS_ATTRIBUTES = {name for each in TORCHS_OBJECTS for name in dir(each)}
BY_NAME = {"getattr", "setattr", "delattr", "hasattr", "attrgetter", "methodcaller", "get"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_private_path(dotted):
    first, *rest = dotted.split(".")
    if rest[:1] in (["ops"], ["aten"]):
        return False  # an operator such as `aten._unsafe_view` has a schema, and keeps it
    return first == "torch" and any(is_private(part) or part == "experimental" for part in rest)


def defined(tree):
    """The attributes that its classes and its module have."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef):
            for statement in node.body:
                yield from declared(statement)
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def declared(statement):
    match statement:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.AnnAssign(ast.Name(name)):
            yield name
        case ast.Assign([target]):
            names = (node for node in ast.walk(target) if isinstance(node, ast.Name))
            yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def imported(tree):
    """Each name that an import binds, and the dotted path of what it imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.asname or alias.name.partition(".")[0], alias.name
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"


def offences(text, ours=frozenset()):
    """`ours` are the attributes that any file of the source defines."""
    tree = ast.parse(text)
    known = {*defined(tree), *NAMED_TUPLE, *(ours - TORCHS_ATTRIBUTES)}
    paths = {}
    for name, path in imported(tree):
        paths[name] = "torch" if name == "torch" else path
        if is_private_path(path) or "mock" in path.split("."):
            yield f"imports {path}"

    def resolved(node):
        """The dotted path, if the expression is one of torch's modules or lies in one."""
        first, dot, rest = ast.unparse(node).partition(".")
        path = paths.get(first, "") + dot + rest
        return path if re.fullmatch(r"torch(\.\w+)*", path) else ""

    def is_foreign(owner, name):
        is_operator = owner is not None and ast.unparse(owner).endswith("aten")
        return is_private(name) and name not in known and not is_operator

    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node) not in OF_OTHER_LIBRARIES:
            if resolved(node) and not isinstance(node.ctx, ast.Load):
                yield f"patches {ast.unparse(node)}"
            elif node.attr in ("py_impl", "py_kernels"):
                yield f"patches {ast.unparse(node.value)}"
            elif is_private_path(resolved(node)) or is_foreign(node.value, node.attr):
                yield f"uses {ast.unparse(node)}"
        elif isinstance(node, ast.Call) and node.args:
            function, owner = ast.unparse(node.func).rpartition(".")[2], node.args[0]
            if function in ("setattr", "delattr") and resolved(owner):
                yield f"patches {ast.unparse(owner)}"
            elif function in BY_NAME:
                names = (ast.unparse(x).lstrip("f") for x in node.args[:2])
                for name in (name.strip("'") for name in names if name.startswith("'")):
                    if not name.startswith("_{") and is_foreign(owner, name):
                        yield f"uses {name}"
        elif isinstance(node, ast.Constant) and isinstance(string := node.value, str):
            is_library = "libtorch" in string
            if is_library or is_private_path(string):
                yield f"names {string}"


def test_no_other_file_has_a_private_name_or_a_patch():
    texts = {path.relative_to(ROOT).as_posix(): path.read_text() for path in FILES}
    others = {name: text for name, text in texts.items() if not name.startswith((*INTERNALS,))}
    ours = {name for text in others.values() for name in defined(ast.parse(text))}
    found = [
        f"{name} {offence}" for name, text in others.items() for offence in offences(text, ours)
    ]
    assert found == []


@pytest.mark.parametrize("internals", INTERNALS)
def test_all_that_the_internals_offer_is_named_in_their_tests(internals):
    tests = "\n".join(path.read_text() for path in ROOT.glob(INTERNALS[internals]))
    paths = [path for path in FILES if path.relative_to(ROOT).as_posix().startswith(internals)]
    offered = [
        f"{path.stem}.{name}"
        for path in paths
        for statement in ast.parse(path.read_text()).body
        for name in declared(statement)
        if not name.startswith("_")
    ]
    assert offered
    assert [name for name in offered if not re.search(rf"\b{re.escape(name)}\b", tests)] == []


@pytest.mark.parametrize(
    "text",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree as pytree",
        "from torch.fx.experimental import proxy_tensor",
        "from unittest import mock",
        "import torch; torch._check(x)",
        "from torch import fx; fx.experimental.proxy_tensor",
        "from torch.autograd import forward_ad\n_current_level = forward_ad._current_level",
        "x._version",
        "class Model(Module):\n def f(self): return self._parameters",
        "ctx._flag = True",
        "getattr(op, '_schema')",
        "getattr(module, f'_get_{name}')",
        "operator.attrgetter('_base')",
        "node.meta.get('_checkpoint_context_fn')",
        "import torch; torch.sin = f",
        "from torch.utils import checkpoint; setattr(checkpoint, name, f)",
        "op.py_kernels[key] = f",
        "sys.modules.get('torch.distributed._functional_collectives')",
        "CDLL('libtorch_cpu.so')",
    ],
)
def test_an_offence_is_found(text):
    assert list(offences(text, {"_version", "_parameters"}))


@pytest.mark.parametrize(
    "text",
    [
        "import torch; torch.ops.aten._unsafe_view.default; aten._to_copy",
        "import torch; x.__torch_dispatch__ is torch.Tensor.__torch_dispatch__",
        "class Own:\n def f(self, other): self._known = other._known",
        "report._details",
        "getattr(self, f'_{node.op}')",
        "point._replace(x=1)",
    ],
)
def test_what_is_public_or_ours_is_no_offence(text):
    assert list(offences(text, {"_details"})) == []
