"""Builds a kernel that maps a function of `Lanes` over tensors, for testing arithmetic alone."""

import ctypes

import pytest
import torch
from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from remelt.codegen import targets
from remelt.codegen.emission import llvm
from remelt.codegen.emitter.lanes import Emitter
from remelt.codegen.emitter.pointers import Pointer
from remelt.dialects import dtypes
from remelt.pipelines import registry
from remelt.runtime.launchers import native


def dtype_of(tensor):
    return dtypes.BY_TORCH_NAME[str(tensor.dtype).removeprefix("torch.")]


def torch_dtype(dtype):
    return getattr(torch, dtype.torch)


def build(body, inputs, width, target):
    """LLVM IR for `kernel(count, *inputs, output)`, and the output's type.

    On a GPU each block is one thread, which computes `width` elements.
    """
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        arguments = ", ".join(f"%p{i}: !llvm.ptr" for i in range(len(inputs) + 1))
        if target.is_gpu:
            module = ir.Module.parse(f"""gpu.module @m {{
              gpu.func @kernel(%n: i64, {arguments}) kernel {{
                %b = nvvm.read.ptx.sreg.ctaid.x : i32
                %t = nvvm.read.ptx.sreg.tid.x : i32
                %s = nvvm.read.ptx.sreg.ntid.x : i32
                %f = arith.muli %b, %s : i32
                %i = arith.addi %f, %t : i32
                gpu.return }} }}""")
            unit = module.body.operations[0]
            block = entry = unit.regions[0].blocks[0].operations[0].regions[0].blocks[0]
            index = entry.operations[4].result
        else:
            unit = module = ir.Module.parse(f"""func.func @kernel(%n: i64, {arguments}) {{
              %0 = arith.constant 0 : i64
              %1 = arith.constant 1 : i64
              scf.for %i = %0 to %n step %1 : i64 {{ }}
              return }}""")
            entry = module.body.operations[0].regions[0].blocks[0]
            block = entry.operations[2].regions[0].blocks[0]
            index = block.arguments[0]
        emit = Emitter(target, entry)
        offset = emit.wrap(index, dtypes.I32 if target.is_gpu else dtypes.I64)
        with ir.InsertionPoint.at_block_terminator(block):
            _, *addresses, output = entry.arguments
            pointers = (Pointer(emit, *pair) for pair in zip(addresses, inputs, strict=True))
            first = offset * width
            result = emit.splat(body(*(x.at(first).read(width) for x in pointers)), width)
            Pointer(emit, output, result.dtype).at(first).write(result)
        module.operation.verify()
        lowering = registry.GPU_LOWERING if target.is_gpu else registry.CPU_LOWERING
        PassManager.parse(f"builtin.module({lowering})").run(module.operation)
        return llvm.to_llvm_ir(unit.operation), result.dtype


def compile_kernel(body, inputs, width=16, target="cpu"):
    """A function from tensors of one length to a tensor."""
    target = targets.resolve(target)
    text, result = build(body, inputs, width, target)
    library = native.load(llvm.emit_object(text, target), ["kernel"])
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (len(inputs) + 2))

    def call(*tensors):
        count = len(tensors[0])
        padded = [torch.cat([t, t[:1].expand(-count % width)]) for t in tensors]
        out = torch.empty(len(padded[0]), dtype=torch_dtype(result))
        pointers = [t.data_ptr() for t in (*padded, out)]
        signature(library.address("kernel"))(len(out) // width, *pointers)
        return out[:count]

    return call


def run(body, *tensors, width=16, target="cpu"):
    return compile_kernel(body, [dtype_of(t) for t in tensors], width, target)(*tensors)


def require(cpu):
    """Skip unless this machine can run code for `cpu`."""
    needed = targets.features(targets.resolve(f"cpu:{cpu}"))
    if not set(needed) <= set(targets.features(targets.host())):
        pytest.skip(f"this machine cannot run code for {cpu}")


def assert_identical(got, expected, signed_zeros=True):
    """The same values, where any NaN equals any other."""
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    if signed_zeros and got.is_floating_point():
        assert torch.equal(got.signbit() | got.isnan(), expected.signbit() | got.isnan())
