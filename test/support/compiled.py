"""Runs a program eagerly and compiled, and compares all that a caller can see."""

import copy

import torch
from torch.utils import _pytree as pytree

import remelt
from remelt.frontend.backend import compile_dynamo_graph
from remelt.frontend.capture import flex
from remelt.frontend.options import Options
from remelt.frontend.report import Report

from support.tensors import duplicate

TARGETS = ("cpu", "emulate:sm_90")
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


class Compiled:
    """A compiled function with the report of everything that has been compiled for it."""

    def __init__(self, fn, target="cpu", dynamic=False, **options):
        self.report, self.graphs = Report(), 0
        parsed = Options.parse({"target": target, **options})

        @flex.trains_on_cpu
        def backend(gm, inputs):
            self.graphs += 1
            return compile_dynamo_graph(gm, inputs, parsed, self.report)

        self.fn = torch.compile(fn, backend=backend, dynamic=dynamic)

    def __call__(self, *args):
        return self.fn(*args)

    def schedules(self, phase="forward"):
        kernels = (kernel for kernel in self.report.kernels if kernel.phase == phase)
        return ["+".join(kernel.schedules) for kernel in kernels]


def tensors(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def twin(tree):
    """Duplicates that require a gradient where the originals do."""
    return pytree.tree_map_only(
        torch.Tensor, lambda x: duplicate(x).requires_grad_(x.requires_grad), tree
    )


def observe(fn, module, args):
    """Results, then gradients, then the arguments and buffers as the call left them."""
    state = list(module.buffers()) if isinstance(module, torch.nn.Module) else []
    parameters = list(module.parameters()) if isinstance(module, torch.nn.Module) else []
    leaves = [x for x in (*tensors(args), *parameters) if x.requires_grad]
    results = tensors(fn(*args))
    roots = [x for x in results if x.requires_grad]
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in roots]
    gradients = torch.autograd.grad(roots, leaves, upstream, allow_unused=True) if roots else ()
    return results, [*gradients, *tensors(args), *state]


def assert_close(got, expected):
    """Errors count against the tensor's largest finite element, as those of a sum do."""
    if expected is None:
        assert got is None
        return
    tolerance = TOLERANCES.get(expected.dtype, 0)
    scale = expected.detach().double().nan_to_num(0, 0, 0).abs().max() if expected.numel() else 0
    atol = tolerance * max(float(scale), 1e-2)
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=atol, equal_nan=True)


def agree(compiled, fn, args, subject=None):
    """`subject` is the module that was compiled, if `fn` is a copy of it."""
    got = observe(compiled, subject, twin(args))
    expected = observe(fn, fn if subject is not None else None, twin(args))
    for a, b in zip([*got[0], *got[1]], [*expected[0], *expected[1]], strict=True):
        assert_close(a, b)
    for a, b in zip(got[0], expected[0], strict=True):
        moving = [axis for axis, size in enumerate(b.shape) if size > 1 and b.numel()]
        assert [a.stride(axis) for axis in moving] == [b.stride(axis) for axis in moving]


def check(fn, *args, target="cpu", dynamic=False, fallbacks=(), **options):
    """Assert that `fn` compiles to kernels, but for `fallbacks`, and behaves as in eager."""
    is_module = isinstance(fn, torch.nn.Module)
    compiled = Compiled(fn, target, dynamic, **options)
    agree(compiled, copy.deepcopy(fn) if is_module else fn, args, fn if is_module else None)
    assert sorted({fallback.op for fallback in compiled.report.fallbacks}) == sorted(fallbacks)
    assert compiled.report.kernels, "nothing was generated"
    return compiled


WAYS = ("direct", "wrapped", "bundle")  # in which a graph reaches autograd


class Compiler:
    """Compiles each function that a scenario gives it, in one of the `WAYS`."""

    def __init__(self, way, folder, **options):
        self.way, self.folder, self.options, self.made = way, folder, options, []

    def __call__(self, fn):
        if self.way == "bundle":
            return self.bundled(fn)
        if self.way == "direct":
            self.made.append(Compiled(fn, **self.options))
            return self.made[-1]
        # A further result that is a view of an argument needs AOTAutograd's wrappers.
        compiled = Compiled(lambda spare, *args: (fn(*args), spare[1:]), **self.options)
        self.made.append(compiled)
        return lambda *args: compiled(torch.zeros(2), *args)[0]

    def bundled(self, fn):
        loaded = []

        def call(*args):
            if not loaded:
                remelt.export(fn, args, self.folder / "scenario.remelt", training=True)
                loaded.append(remelt.runtime.load(self.folder / "scenario.remelt"))
            return loaded[0](*args)

        return call

    @property
    def fallbacks(self):
        return sorted({each.op for made in self.made for each in made.report.fallbacks})

    def check(self, scenario, *fallbacks):
        """Assert that `scenario(compile_)` gives what it gives if nothing is compiled.

        Each of the `fallbacks` is a part of the text of one that is to be reported.
        """
        torch.manual_seed(0)
        expected = pytree.tree_leaves(scenario(lambda fn: fn))
        torch.manual_seed(0)
        got = pytree.tree_leaves(scenario(self))
        assert expected
        for a, b in zip(got, expected, strict=True):
            if isinstance(b, torch.Tensor):
                assert_close(a, b)
            else:
                assert a == b
        assert len(self.fallbacks) == len(fallbacks), self.fallbacks
        assert all(part in text for part, text in zip(fallbacks, self.fallbacks, strict=True))
        assert all(made.report.kernels for made in self.made), "nothing was generated"
        assert self.made or (self.folder / "scenario.remelt").exists()


def gradients(loss, *leaves, **settings):
    return torch.autograd.grad(loss, leaves, allow_unused=True, **settings)
