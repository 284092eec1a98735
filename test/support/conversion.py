"""Takes a function through import, functionalization and conversion, and compares it with eager."""

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch_mlir import ir

from remelt.dialects import melt, serialize, table
from remelt.dialects.target import Target
from remelt.frontend import importer, reporting
from remelt.frontend.capture.operators import decompositions, undecomposed
from remelt.frontend.torch_internals import dispatcher
from remelt.transforms.functionalize import Functionalize
from remelt.transforms.torch_to_melt import ConvertTorchToMelt

from support import interpreter
from support.compiled import duplicate
from support.tensors import with_gradients

CPU, GPU = Target(), Target("cuda", "sm_90")


def convert(
    gm, forward_outputs=None, *, remove_views=False, reparse=False, device="cpu", target=CPU
):
    """The `melt` graph of `gm`, and what was imported. With `reparse`, by way of printed text."""
    with melt.new_context():
        imported = importer.import_graph(gm, target, torch.device(device), forward_outputs)
        module = imported.module
        for step in (Functionalize(remove_views), ConvertTorchToMelt()):
            module = ir.Module.parse(str(module)) if reparse else module
            step.run(module.operation)
        module = ir.Module.parse(str(module)) if reparse else module
        graph = serialize.read(next(serialize.functions(module.operation)))
    for node in graph.nodes:
        melt.verify(node)
    return graph, imported


def fallbacks(graph):
    targets = {node.attrs["target"] for node in graph.nodes if node.op == "call"}
    return sorted(
        x for x in targets if not table.is_library(x) and not x.startswith(reporting._OURS)
    )


def trace(fn, args, dynamic=False, decompose=True):
    mode = "symbolic" if dynamic else "fake"
    flat = make_fx(
        lambda *args: pytree.tree_leaves(fn(*args)),
        decompositions.table() if decompose else {},
        tracing_mode=mode,
        _allow_non_fake_inputs=True,
    )
    undecomposed.install()
    with enable_python_dispatcher(), dispatcher.diverting():  # as AOTAutograd traces
        return flat(*map(duplicate, args))


def run(fn, args, *, dynamic=False, traced_on=None, **options):
    """The results of the converted `fn` on `args`, which it may overwrite, and its graph."""
    graph, imported = convert(trace(fn, traced_on or args, dynamic), **options)
    results = interpreter.evaluate(graph, args, imported.constants)
    return [None if slot is None else results[slot] for slot in imported.slots], graph


def layouts(tensors):
    """The strides that matter, and for each tensor the first that shares its storage, and where."""
    owners, found = {}, []
    for i, x in enumerate(tensors):
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and x.numel():
            first, start = owners.setdefault(
                x.untyped_storage().data_ptr(), (i, x.storage_offset())
            )
            strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
            found.append((strides, first, x.storage_offset() - start))
    return found


def check(fn, *args, calls=(), grad=False, rtol=None, atol=None, **options):
    """Values, types, strides, aliasing and writes match eager's, and only `calls` fall back.

    `grad` asks for the gradients of all floating-point arguments, or says for each if to.
    """
    wanted = [x.is_floating_point() for x in args] if grad is True else grad or []
    fn = with_gradients(fn, wanted) if grad else fn
    ours, theirs = list(map(duplicate, args)), list(map(duplicate, args))
    expected = pytree.tree_leaves(fn(*theirs))
    results, graph = run(fn, ours, **options)
    got, expected = [*ours, *results], [*theirs, *expected]
    torch.testing.assert_close(got, expected, rtol=rtol, atol=atol, equal_nan=True)
    count = len(got) - sum(wanted)  # autograd chooses the strides of a gradient
    assert layouts(got[:count]) == layouts(expected[:count]), (layouts(got), layouts(expected))
    assert fallbacks(graph) == sorted(calls), fallbacks(graph)
    return graph
