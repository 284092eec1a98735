"""Tensor cores, asynchronous copies and banks, on hand-written PTX.

The places of a fragment's elements are the PTX ISA's formulas, in its own terms.
"""

import pytest
import torch
from runtime.emulator.test_emulator import RESULT, kernel, launch, run, shared

from remelt.codegen.emission import ptx
from remelt.runtime.emulator import InvalidPtx, KernelFault

LANES = torch.arange(32)[:, None]
GROUP, IN_GROUP = LANES >> 2, LANES % 4
TILE = ".shared .align 16 .b8 tile[2048];"
OWN = "mov.u32 %r6, tile; mad.lo.u32 %r7, %r0, 16, %r6; mad.wide.u32 %rd2, %r0, 16, %rd0;"


def places_of_a(inner):
    i = torch.arange(inner // 2)
    rows = torch.where((i < 2) | ((i >= 4) & (i < 6)), GROUP, GROUP + 8)
    return rows, IN_GROUP * 2 + (i & 1) + torch.where(i < 4, 0, 8)


def places_of_b(inner):
    i = torch.arange(inner // 4)
    return IN_GROUP * 2 + (i & 1) + torch.where(i < 2, 0, 8), GROUP


def places_of_c():
    i = torch.arange(4)
    return torch.where(i < 2, GROUP, GROUP + 8), IN_GROUP * 2 + (i & 1)


def product(inner, name, guard=""):
    """Each thread has 12 words of the first operand: A's, then B's from 4, and C's from 8."""
    a, b = ("{%a0, %a1, %a2, %a3}", "{%a4, %a5}") if inner == 16 else ("{%a0, %a1}", "{%a4}")
    return f""".reg .b32 %a<8>; .reg .f32 %c<4>; setp.lt.u32 %p0, %r0, 31;
        mad.wide.u32 %rd2, %r0, 48, %rd0; mad.wide.u32 %rd3, %r0, 16, %rd1;
        ld.global.v4.b32 {{%a0, %a1, %a2, %a3}}, [%rd2];
        ld.global.v2.b32 {{%a4, %a5}}, [%rd2+16];
        ld.global.v4.f32 {{%c0, %c1, %c2, %c3}}, [%rd2+32];
        {guard} mma.sync.aligned.m16n8k{inner}.row.col.f32.{name}.{name}.f32
            {{%c0, %c1, %c2, %c3}}, {a}, {b}, {{%c0, %c1, %c2, %c3}};
        st.global.v4.f32 [%rd3], {{%c0, %c1, %c2, %c3}};"""


@pytest.mark.parametrize("inner", [8, 16])
@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_mma_multiplies_each_warps_fragments(inner, name, dtype):
    a, b = (torch.randint(-9, 10, shape).to(dtype) for shape in ((2, 16, inner), (2, inner, 8)))
    c, given = torch.randn(2, 16, 8), torch.zeros(2, 32, 24, dtype=dtype)
    given[..., : inner // 2] = a[:, *places_of_a(inner)]
    given[..., 8 : 8 + inner // 4] = b[:, *places_of_b(inner)]
    given[..., 16:] = c[:, *places_of_c()].contiguous().view(dtype)
    out, code = torch.zeros(2, 32, 4), kernel(product(inner, name))
    launch(code, given, out, block=64)
    assert torch.equal(out, (a.float() @ b.float() + c)[:, *places_of_c()])
    assert not ptx.find_ptxas() or ptx.assemble(code, "sm_90")


def test_mma_takes_a_whole_warp_and_its_architecture():
    with pytest.raises(KernelFault, match="not all 32 threads"):
        run(product(16, "f16", "@%p0"), 384)
    with pytest.raises(InvalidPtx, match="needs sm_80"):
        launch(kernel(product(16, "f16"), arch=75), torch.zeros(384), torch.zeros(128))


FILL = f"""{OWN} .reg .b32 %a<4>; ld.global.v4.b32 {{%a0, %a1, %a2, %a3}}, [%rd2];
    st.shared.v4.b32 [%r7], {{%a0, %a1, %a2, %a3}}; bar.sync 0;"""
LOAD_FOUR = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%a0, %a1, %a2, %a3}, [%r7];"


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("turn", ["", ".trans"])
def test_ldmatrix_takes_eight_rows_from_each_eight_threads(count, turn):
    registers = ", ".join(f"%a{i}" for i in range(count))
    body = f"""{FILL} xor.b32 %r7, %r0, 13; mad.lo.u32 %r7, %r7, 16, %r6;
        ldmatrix.sync.aligned.m8n8.x{count}{turn}.shared.b16 {{{registers}}}, [%r7];
        mad.wide.u32 %rd3, %r0, 16, %rd1; st.global.v4.b32 [%rd3], {{%a0, %a1, %a2, %a3}};"""
    given, out = torch.arange(256, dtype=torch.int16).view(32, 8), torch.zeros(32, 4, 2).short()
    launch(kernel(body, TILE), given, out)
    for number, matrix in enumerate(given[torch.arange(32) ^ 13].view(4, 8, 8)[:count]):
        matrix = matrix.T if turn else matrix
        assert torch.equal(out[:, number], matrix[GROUP, IN_GROUP * 2 + torch.arange(2)])


def test_the_whole_warp_reads_the_row_that_a_thread_names():
    with pytest.raises(KernelFault, match="store where another thread read"):
        run(f"{FILL} {LOAD_FOUR} st.shared.u32 [%r7], %r0;", top=TILE)


COPY, COMMIT = f"{OWN} cp.async.cg.shared.global [%r7], [%rd2], 16;", "cp.async.commit_group;"
SECOND = "cp.async.ca.shared.global [%r7+512], [%rd2+4], 4;"
READ, READ_SECOND = "ld.shared.u32 %r1, [%r7+8];", "ld.shared.u32 %r1, [%r7+512];"
NEIGHBOURS = "xor.b32 %r7, %r7, 16;"


@pytest.mark.parametrize(
    ("body", "first"),
    [
        (f"{COPY} cp.async.wait_all; {READ}", [2, 6]),
        (f"{COPY} {COMMIT} {SECOND} {COMMIT} cp.async.wait_group 1; {READ}", [2, 6]),
        (f"{COPY} {COMMIT} {SECOND} {COMMIT} cp.async.wait_group 0; {READ_SECOND}", [1, 5]),
        (f"{COPY} cp.async.wait_all; bar.sync 0; {NEIGHBOURS} {READ}", [6, 2]),
    ],
)
def test_a_copy_arrives_when_it_is_waited_for(body, first):
    assert run(body + RESULT, top=TILE)[0][:2] == first


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (f"{COPY} {COMMIT} bar.sync 0; {READ}", "has not been waited for"),
        (f"{COPY} cp.async.wait_group 0; {READ}", "has not been waited for"),
        (f"{COPY} {COMMIT} {SECOND} {COMMIT} cp.async.wait_group 1; {READ_SECOND}", "has not been"),
        (f"{COPY} bar.sync 0; cp.async.wait_all; {NEIGHBOURS} {READ}", "another thread wrote"),
        (f"{OWN} {NEIGHBOURS} {READ} {COPY}", "another thread read"),
        (f"{OWN} cp.async.cg.shared.global [%r7], [%rd2+8], 16;", "misaligned"),
        (f"{OWN} cp.async.cg.shared.global [%r7], [%rd2], 8;", "cannot copy 8 bytes"),
    ],
)
def test_faults_of_copies(body, problem):
    with pytest.raises(KernelFault, match=problem):
        run(body, top=TILE)


def test_a_short_source_is_filled_up_with_zeros_and_an_empty_one_is_not_read():
    body = f"""{OWN} setp.lt.u32 %p0, %r0, 2; mad.lo.u32 %r2, %r0, 4, 8; selp.u32 %r2, %r2, 0, %p0;
        @!%p0 mov.u64 %rd2, 0;
        cp.async.cg.shared.global [%r7], [%rd2], 16, %r2; cp.async.wait_all; {READ}"""
    assert run(body + RESULT, top=TILE)[0][:3] == [0, 6, 0]


@pytest.mark.parametrize(
    ("index", "conflicts"),
    [("mov.u32 %r7, 5", 0), ("shr.u32 %r7, %r0, 1", 0)]
    + [(f"mul.lo.u32 %r7, %r0, {n}", turns - 1) for n, turns in ((1, 1), (2, 2), (3, 1), (16, 16))],
)
def test_words_of_one_bank_take_turns(index, conflicts):
    assert run(shared("ld", index), top=TILE, grid=3)[1].bank_conflicts == 3 * conflicts


@pytest.mark.parametrize(("pitch", "conflicts"), [(16, 0), (48, 0), (32, 4), (64, 12)])
@pytest.mark.parametrize("load", [LOAD_FOUR, "ld.shared.v4.b32 {%a0, %a1, %a2, %a3}, [%r7];"])
def test_vectors_are_served_eight_lanes_at_a_time(load, pitch, conflicts):
    body = f".reg .b32 %a<4>; mov.u32 %r6, tile; mad.lo.u32 %r7, %r0, {pitch}, %r6; {load}"
    assert run(body, top=TILE)[1].bank_conflicts == conflicts
