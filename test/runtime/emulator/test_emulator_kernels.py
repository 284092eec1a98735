"""The emulator on what LLVM makes of the idioms that GPU schedules use."""

import itertools

import pytest
import torch
from runtime.emulator.test_emulator import launch

from remelt.codegen import targets
from remelt.codegen.emission import ptx

ARCHS = pytest.mark.parametrize("arch", [75, 80, 90, 100])
TID, BID = "llvm.nvvm.read.ptx.sreg.tid.x", "llvm.nvvm.read.ptx.sreg.ctaid.x"
BARRIER = "call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)"


def run(arch, body, *tensors, grid=1, block=32, shared=0, top=""):
    """`body` has pointers %a, %b and so on, %t and %k for thread and block, and %i for both."""
    pointers = ", ".join(f"ptr %{name}" for name in "abcd"[: len(tensors)])
    source = f"""{top}
define ptx_kernel void @kernel({pointers}) "nvvm.maxntid"="256" "nvvm.minctasm"="2" {{
entry:
  %t = call i32 @{TID}()
  %k = call i32 @{BID}()
  %first = mul i32 %k, {block}
  %i = add i32 %first, %t
{body}
  ret void
}}
!0 = !{{}}
!1 = !{{i32 1}}"""
    code = ptx.emit_ptx(source, targets.resolve(f"cuda:sm_{arch}"))
    return code, launch(code, *tensors, grid=grid, block=block, shared=shared, arch=arch)


@ARCHS
@pytest.mark.parametrize("hint", ["", ", !invariant.load !0", ", !nontemporal !1"])
@pytest.mark.parametrize(
    ("vector", "dtype"),
    [
        ("4 x float", torch.float32),
        ("2 x double", torch.float64),
        ("8 x half", torch.float16),
        ("8 x bfloat", torch.bfloat16),
        ("16 x i8", torch.int8),
    ],
)
@pytest.mark.sampled
def test_vector_accesses(arch, vector, dtype, hint):
    x = (torch.arange(96 * 16 // dtype.itemsize) % 61 - 30).to(dtype)
    out = torch.zeros_like(x)
    body = f"""%p = getelementptr <{vector}>, ptr %a, i32 %i
      %q = getelementptr <{vector}>, ptr %b, i32 %i
      %x = load <{vector}>, ptr %p, align 16{hint}
      %y = {"fadd" if dtype.is_floating_point else "add"} <{vector}> %x, %x
      store <{vector}> %y, ptr %q, align 16"""
    _, record = run(arch, body, x, out, grid=3)
    assert torch.equal(out, x + x)
    assert record.loads.requests == record.stores.requests == 3 and record.loads.sectors == 48


def warp_sum(value, result):
    steps, names = [], [value, *(f"{result}{n}" for n in range(4)), result]
    for n, (old, new) in enumerate(itertools.pairwise(names)):
        call = f"@llvm.nvvm.shfl.sync.bfly.f32(i32 -1, float {old}, i32 {16 >> n}, i32 31)"
        steps.append(f"{new}.other = call float {call}\n{new} = fadd float {old}, {new}.other")
    return "\n".join(steps)


@ARCHS
@pytest.mark.parametrize("count", [0, 1000, 40001])
def test_the_last_block_finishes_a_sum(arch, count):
    """Ragged loops, shuffles, static and dynamic shared memory, and a counter that wraps."""
    blocks = 300  # more than one batch
    body = f"""br label %head
    head:
      %j = phi i32 [%i, %entry], [%next, %step]
      %own = phi float [0.0, %entry], [%more, %step]
      %go = icmp slt i32 %j, {count}
      br i1 %go, label %step, label %fold
    step:
      %p = getelementptr float, ptr %a, i32 %j
      %x = load float, ptr %p
      %more = fadd float %own, %x
      %next = add i32 %j, {blocks * 64}
      br label %head
    fold:
      {warp_sum("%own", "%warp")}
      %w = lshr i32 %t, 5
      %slot = getelementptr float, ptr addrspace(3) @dynamic, i32 %w
      store float %warp, ptr addrspace(3) %slot
      {BARRIER}
      %leads = icmp eq i32 %t, 0
      br i1 %leads, label %publish, label %meet
    publish:
      %two = load <2 x float>, ptr addrspacecast (ptr addrspace(3) @dynamic to ptr)
      %part = call float @llvm.vector.reduce.fadd(float 0.0, <2 x float> %two)
      %q = getelementptr float, ptr %b, i32 %k
      store float %part, ptr %q
      call void @llvm.nvvm.membar.gl()
      fence syncscope("device") acq_rel
      %ticket = atomicrmw uinc_wrap ptr %c, i32 {blocks - 1} syncscope("device") monotonic
      store i32 %ticket, ptr addrspace(3) @ticket
      br label %meet
    meet:
      {BARRIER}
      %seen = load i32, ptr addrspace(3) @ticket
      %last = icmp eq i32 %seen, {blocks - 1}
      br i1 %last, label %again, label %end
    again:
      %m = phi i32 [%t, %meet], [%n, %again]
      %r = getelementptr float, ptr %b, i32 %m
      %y = load volatile float, ptr %r
      %old = atomicrmw fadd ptr %d, float %y monotonic
      %n = add i32 %m, 64
      %on = icmp slt i32 %n, {blocks}
      br i1 %on, label %again, label %end
    end:"""
    top = """@dynamic = external addrspace(3) global [0 x float], align 16
      @ticket = internal addrspace(3) global i32 undef"""
    x, parts = torch.arange(count + 1.0) % 7, torch.full([blocks], torch.nan)
    counter, total = torch.zeros(1, dtype=torch.int32), torch.zeros(1)
    run(arch, body, x, parts, counter, total, grid=blocks, block=64, shared=8, top=top)
    assert total == x[:count].sum() and counter == 0


@ARCHS
@pytest.mark.parametrize(
    ("type_", "dtype"),
    [
        ("half", torch.float16),
        ("bfloat", torch.bfloat16),
        ("float", torch.float32),
        ("double", torch.float64),
        ("i8", torch.int8),
        ("i16", torch.int16),
        ("i32", torch.int32),
        ("i64", torch.int64),
    ],
)
@pytest.mark.sampled
def test_scatter_add(arch, type_, dtype):
    """Natively or by a loop of compare-and-swap, as the type and the GPU have it."""
    index = torch.randint(8, [384], generator=torch.Generator().manual_seed(0))
    x, out = (torch.arange(384) % 5 - 1).to(dtype), torch.zeros(8, dtype=dtype)
    body = f"""%p = getelementptr i64, ptr %a, i32 %i
      %j = load i64, ptr %p
      %q = getelementptr {type_}, ptr %b, i32 %i
      %x = load {type_}, ptr %q
      %r = getelementptr {type_}, ptr %c, i64 %j
      %old = atomicrmw {"f" * dtype.is_floating_point}add ptr %r, {type_} %x monotonic"""
    run(arch, body, index, x, out, grid=3, block=128)
    assert torch.equal(out, torch.zeros_like(out).index_add(0, index, x))


@ARCHS
def test_local_arrays_and_pointers_of_any_space(arch):
    body = """%array = alloca [8 x i32]
      store volatile <8 x i32>
        <i32 0, i32 1, i32 4, i32 9, i32 16, i32 25, i32 36, i32 49>, ptr %array
      %j = and i32 %t, 7
      %local = getelementptr i32, ptr %array, i32 %j
      %shared = getelementptr i32, ptr addrspacecast (ptr addrspace(3) @tile to ptr), i32 %t
      store i32 -5, ptr %shared
      %global = getelementptr i32, ptr %a, i32 %i
      %low = icmp ult i32 %t, 10
      %high = icmp ugt i32 %t, 20
      %either = select i1 %high, ptr %shared, ptr %global
      %p = select i1 %low, ptr %local, ptr %either
      %x = load volatile i32, ptr %p
      %y = add i32 %x, 100
      store volatile i32 %y, ptr %p
      %z = load volatile i32, ptr %p
      store i32 %z, ptr %global"""
    x = torch.full([2, 32], 7, dtype=torch.int32)
    run(arch, body, x, grid=2, top="@tile = internal addrspace(3) global [32 x i32] undef")
    assert (x - 100).tolist() == [[(t % 8) ** 2 for t in range(10)] + [7] * 11 + [-5] * 11] * 2


@pytest.mark.parametrize("arch", [90, 100])
def test_early_exits_votes_and_dependent_launch(arch):
    body = f"""call void @llvm.nvvm.griddepcontrol.wait()
      call void @llvm.nvvm.griddepcontrol.launch.dependents()
      %inside = icmp ult i32 %i, 104
      br i1 %inside, label %work, label %end
    work:
      {BARRIER}
      %odd = trunc i32 %t to i1
      %votes = call i32 @llvm.nvvm.vote.ballot.sync(i32 -1, i1 %odd)
      %leader = call i32 @llvm.nvvm.shfl.sync.idx.i32(i32 -1, i32 %i, i32 0, i32 31)
      %count = call i32 @llvm.ctpop(i32 %votes)
      %x = add i32 %leader, %count
      %p = getelementptr i32, ptr %a, i32 %i
      store i32 %x, ptr %p
      br label %end
    end:"""
    out = torch.zeros(104, dtype=torch.int32)
    run(arch, body, out, grid=3, block=64)
    assert out.tolist() == [16] * 32 + [48] * 32 + [80] * 32 + [100] * 8
