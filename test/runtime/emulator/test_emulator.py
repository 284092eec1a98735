"""The emulator's machine on hand-written PTX: control flow, planted faults and counts."""

import re
import struct

import pytest
import torch

from remelt.runtime.emulator import InvalidPtx, KernelFault, Traffic, emulated_driver
from remelt.runtime.launchers.driver import DriverError


def launch(code, *tensors, grid=1, block=32, shared=0, arch=90, scalars=b""):
    """Run `kernel(*scalars, *tensors)`, and give the record of the launch."""
    driver = emulated_driver(arch)
    function = driver.function(driver.load(code), "kernel")
    params = scalars + struct.pack(f"{len(tensors)}Q", *(t.data_ptr() for t in tensors))
    grid, block = ((n, 1, 1) if isinstance(n, int) else n for n in (grid, block))
    with driver.record() as launches:
        driver.launch(function, grid, block, shared, params, *tensors)
    return launches[0]


def kernel(body, top="", directives="", arch=90):
    """`body` finds two pointers in %rd0 and %rd1, and its thread's and block's in %r0 and %r9."""
    return f""".version 8.8
.target sm_{arch}
.address_size 64
{top}
.visible .entry kernel(.param .u64 first, .param .u64 second) {directives}
{{
.reg .pred %p<4>; .reg .b32 %r<10>; .reg .b64 %rd<10>;
ld.param.u64 %rd0, [first]; ld.param.u64 %rd1, [second];
mov.u32 %r0, %tid.x; mov.u32 %r9, %ctaid.x;
{body}
ret;
}}"""


def run(body, size=256, top="", directives="", **shape):
    """The first operand counts up from 0. Gives the second, at first zeros, and the record."""
    given, out = torch.arange(size, dtype=torch.int32), torch.zeros(size, dtype=torch.int32)
    record = launch(kernel(body, top, directives), given, out, **shape)
    return out.tolist(), record


# Each thread stores %r1 at its own place in the second operand.
RESULT = "mad.lo.u32 %r8, %r9, %ntid.x, %r0; mad.wide.u32 %rd9, %r8, 4, %rd1; st.u32 [%rd9], %r1;"
TILE = ".shared .align 16 .b8 tile[256];"


def shared(operation, index):
    """Access the word of `tile` whose number is `index`, an instruction that sets %r7."""
    forms = {"ld": "ld.shared.u32 %r1, [%r7]", "st": "st.shared.u32 [%r7], %r0"}
    access = forms.get(operation, "atom.shared.add.u32 %r1, [%r7], 1")
    return f"{index}; mov.u32 %r6, tile; mad.lo.u32 %r7, %r7, 4, %r6; {access};"


OWN, NEIGHBOUR, FIRST = "mov.u32 %r7, %r0", "xor.b32 %r7, %r0, 1", "mov.u32 %r7, 0"
OTHER_WARP, PAIR = "xor.b32 %r7, %r0, 32", "and.b32 %r7, %r0, 62"
BARRIER, WARP_BARRIER = "bar.sync 0;", "bar.warp.sync -1;"


def test_threads_know_where_they_are():
    body = "mov.u32 %r0, 0; mov.u32 %r9, 0;"
    for index, extent in ("%ctaid", "%nctaid"), ("%tid", "%ntid"):
        body += "".join(f"mad.lo.u32 %r0, %r0, {extent}.{a}, {index}.{a};" for a in "zyx")
    out, _ = run(body + "mov.u32 %r1, %laneid;" + RESULT, 1260, grid=(2, 3, 5), block=(7, 3, 2))
    assert out == [*range(32), *range(10)] * 30


def test_threads_wait_behind_a_loop_that_comes_later_in_the_text():
    body = f"""mov.u32 %r1, 0; bra head;
        done: {RESULT} ret;
        head: setp.ge.u32 %p0, %r1, %r0; @%p0 bra done;
        add.u32 %r1, %r1, 1; bra head;"""
    out, record = run(body, 64, block=64)
    assert out == list(range(64)) and record.stores.requests == 2


def test_calls_jump_tables_and_global_tables():
    top = """.global .align 4 .u32 squares[4] = {0, 1, 4, 9};
        .func (.param .b32 result) square(.param .b32 x) {
          .reg .b32 %r<2>; .reg .b64 %rd<1>;
          ld.param.b32 %r0, [x]; mov.u64 %rd0, squares; mad.wide.u32 %rd0, %r0, 4, %rd0;
          ld.global.nc.u32 %r1, [%rd0]; st.param.b32 [result], %r1; ret;
        }"""
    body = f"""and.b32 %r2, %r0, 1; mov.u32 %r1, 77;
        cases: .branchtargets even, odd;
        brx.idx %r2, cases;
        odd: {{ .param .b32 x; .param .b32 y; st.param.b32 [x], %r0;
          call.uni (y), square, (x); ld.param.b32 %r1, [y]; }}
        even: {RESULT}"""
    assert run(body, 4, top, block=4)[0] == [77, 1, 77, 9]


def test_what_was_never_written_is_all_ones():
    assert run(shared("ld", OWN) + RESULT, 32, TILE)[0] == [-1] * 32


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("ld.global.u32 %r1, [%rd0+1020]", "+1024", r"out-of-bounds.*global.*1024 bytes into"),
        ("st.global.u8 [%rd1+0], %r0", "+-1", "out-of-bounds access to global"),
        ("atom.global.add.u32 %r1, [%rd1+1020], 1", "+1024", "out-of-bounds access to global"),
        ("ld.global.v2.u64 {%rd2, %rd3}, [%rd0+16]", "+8", "misaligned 16-byte access to global"),
        ("st.u32 [%rd1+4], 0", "+2", "misaligned 4-byte access to global"),
        ("ld.shared.u32 %r1, [tile+252]", "+256", "out-of-bounds access to shared"),
        ("ld.shared.u64 %rd2, [tile+8]", "+4", "misaligned 8-byte access to shared"),
        ("ld.shared.u32 %r1, [dynamic+12]", "+16", "out-of-bounds access to shared"),
        ("st.local.u32 [stack+4], 0", "+8", "out-of-bounds access to local"),
        ("ld.param.u32 %r1, [second+4]", "+8", "out-of-bounds access to parameter"),
    ],
)
def test_a_bad_address_is_a_fault(good, bad, message):
    top, stack = TILE + ".extern .shared .align 16 .b8 dynamic[];", ".local .align 4 .b8 stack[8];"
    run(f"{stack} {good};", top=top, shared=16)
    with pytest.raises(KernelFault, match=message):
        run(f"{stack} {re.sub(r'[+][0-9]+', bad, good)};", top=top, shared=16)


def test_a_fault_names_its_thread_and_writes_nothing():
    whole = torch.zeros(128, dtype=torch.int32)
    place = r"at 'st.u32 \[%rd9\], %r1' in kernel 'kernel', thread \(6, 0, 0\) of block \(2, 0, 0\)"
    with pytest.raises(KernelFault, match=place):  # though the next operand begins right there
        launch(kernel("mov.u32 %r1, 1;" + RESULT), whole[71:], whole[:70], grid=3)
    assert not whole.any()


@pytest.mark.parametrize(
    ("first", "second", "cure"),
    [
        (("st", OWN), ("ld", OTHER_WARP), BARRIER),
        (("ld", OTHER_WARP), ("st", OWN), BARRIER),
        (("st", OWN), ("st", OTHER_WARP), BARRIER),
        (("st", OWN), ("atom", FIRST), BARRIER),
        (("atom", FIRST), ("ld", FIRST), BARRIER),
        (("ld", FIRST), ("atom", FIRST), BARRIER),
        (("ld", FIRST), ("st", OWN), BARRIER),
        (("st", OWN), ("ld", NEIGHBOUR), WARP_BARRIER),
        (("ld", PAIR), ("st", OWN), WARP_BARRIER),
    ],
)
def test_a_missing_barrier_is_a_race(first, second, cure):
    def attempt(between):
        run(shared(*first) + between + shared(*second), top=TILE, grid=2, block=64)

    attempt(cure)
    for too_little in {"", "membar.cta;", WARP_BARRIER} - {cure}:
        with pytest.raises(KernelFault, match="shared-memory race"):
            attempt(too_little)


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(("other", "cure"), [(62, WARP_BARRIER), (0, BARRIER)])
def test_a_reader_does_not_hide_an_earlier_one(other, cure, together):
    """Thread 63 reads a word after another thread, or with it, and then writes it."""
    roles = f"setp.eq.u32 %p0, %r0, 63; setp.eq.or.u32 %p1, %r0, {other}, %p0;"
    reads = "@%p1 ld.shared.u32 %r1, [tile];" + "@%p0 ld.shared.u32 %r1, [tile];" * (not together)

    def attempt(between):
        run(roles + reads + between + "@%p0 st.shared.u32 [tile], 1;", top=TILE, block=64)

    attempt(cure)
    for too_little in {"", WARP_BARRIER} - {cure}:
        with pytest.raises(KernelFault, match="store where another thread read"):
            attempt(too_little)


def test_races_between_widths_and_within_an_instruction():
    with pytest.raises(KernelFault, match="race: load where another thread wrote"):
        run(shared("st", OWN) + "ld.shared.u8 %r1, [tile+7];", top=TILE)
    with pytest.raises(KernelFault, match="race: threads write different values"):
        run(shared("st", PAIR), top=TILE)
    run("st.shared.u32 [tile], 5;", top=TILE)
    run(shared("st", OWN) + shared("ld", OWN) + shared("st", OWN), top=TILE)
    run(shared("atom", FIRST) + shared("atom", PAIR), top=TILE)


def test_a_barrier_in_one_block_does_nothing_for_another():
    body = shared("st", OWN) + "setp.eq.u32 %p0, %r9, 0; @%p0 bar.sync 0;" + shared("ld", NEIGHBOUR)
    run(body, top=TILE, grid=1)
    with pytest.raises(KernelFault, match=r"(?s)race.*of block \(1, 0, 0\)"):
        run(body, top=TILE, grid=2)


def test_a_non_coherent_load_must_not_follow_a_store():
    store = "st.global.u8 [%rd1+7], 1;"
    run(store + "ld.global.nc.u32 %r1, [%rd1+8]; ld.global.u32 %r1, [%rd1+4];")
    run("ld.global.nc.u32 %r1, [%rd1+4];" + store)
    with pytest.raises(KernelFault, match="non-coherent load"):
        run(store + "ld.global.nc.u32 %r1, [%rd1+4];")


SHUFFLE = "shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("@%p0 bar.sync 0;", "divergent barrier"),
        ("@%p0 bra other; bar.sync 0; bra end; other: bar.sync 0; end:", "divergent barrier"),
        ("again: bar.sync 0; not.pred %p0, %p0; @%p0 bra again;", "divergent barrier"),
        ("selp.u32 %r1, 0, 1, %p0; bar.sync %r1;", "threads name different barriers"),
        (f"@%p0 {SHUFFLE} bar.sync 0;", "divergent warp operation"),
        (f"@!%p0 ret; {SHUFFLE}", "its source lane takes no part"),
        ("selp.b32 %r2, 3, -1, %p0; bar.warp.sync %r2;", "not in its own mask"),
    ],
)
def test_divergence_is_a_fault(body, message):
    run(f"setp.lt.u32 %p0, %r0, 0; {body} {RESULT}", block=64)
    with pytest.raises(KernelFault, match=message):
        run(f"setp.lt.u32 %p0, %r0, 5; {body} {RESULT}", block=64)


@pytest.mark.parametrize("leaving", ["exit;", "ret;", f"mov.u32 %r1, 0; {RESULT} ret;"])
def test_a_barrier_does_not_wait_for_threads_that_exit(leaving):
    staying = shared("st", OWN) + BARRIER + shared("ld", NEIGHBOUR) + RESULT
    body = f"setp.ge.u32 %p0, %r0, 40; @%p0 bra leave; {staying} ret; leave: {leaving}"
    assert run(body, 128, TILE, grid=2, block=64)[0] == ([t ^ 1 for t in range(40)] + [0] * 24) * 2


def test_a_trap_and_an_endless_loop_are_faults(monkeypatch):
    with pytest.raises(KernelFault, match=r"(?s)trap.*thread \(9, 0, 0\)"):
        run("setp.eq.u32 %p0, %r0, 9; @%p0 trap;")
    monkeypatch.setattr(emulated_driver(90), "max_steps", 100)
    with pytest.raises(KernelFault, match="still runs after 100 basic blocks"):
        run("again: bra again;")


def test_the_fault_word():
    driver = emulated_driver(90)
    run(f"mov.u64 %rd2, {driver.error_address}; st.global.u32 [%rd2], 3;")
    assert [driver.take_error(), driver.take_error()] == [3, 0]


@pytest.mark.parametrize(
    ("access", "stride", "offset", "expected"),
    [
        ("u32 %r1", 4, 0, Traffic(bytes=256, requests=2, sectors=8, ideal_sectors=8)),
        ("u32 %r1", 4, 4, Traffic(256, 2, 10, 8)),
        ("u32 %r1", 8, 0, Traffic(256, 2, 16, 8)),
        ("u32 %r1", 128, 0, Traffic(256, 2, 64, 8)),
        ("u32 %r1", 0, 0, Traffic(256, 2, 2, 2)),
        ("u8 %r1", 1, 0, Traffic(64, 2, 2, 2)),
        ("v2.u64 {%rd3, %rd4}", 16, 0, Traffic(1024, 2, 32, 32)),
    ],
)
def test_traffic(access, stride, offset, expected):
    type_, registers = access.split(" ", 1)
    body = f"""mad.wide.u32 %rd2, %r0, {stride}, %rd0;
        ld.global.{type_} {registers}, [%rd2+{offset}];
        mad.wide.u32 %rd2, %r0, {stride}, %rd1; st.{type_} [%rd2+{offset}], {registers};"""
    _, record = run(body + shared("st", OWN), 2048, TILE, block=64)
    assert (record.loads, record.stores, record.atomics) == (expected, expected, Traffic())
    assert record.loads.is_coalesced == (expected.sectors == expected.ideal_sectors)
    assert record.operand_bytes == 2 * 2048 * 4


def test_traffic_counts_the_threads_that_run_in_every_batch():
    out, record = run("setp.lt.u32 %p0, %r0, 3; @%p0 red.add.u32 [%rd1], 1;", grid=300, block=128)
    assert out[0] == 900 and record.atomics == Traffic(3600, 300, 300, 300)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (kernel("frobnicate.b32 %r1, %r0;"), "unknown instruction 'frobnicate.b32'"),
        (kernel("ret; wgmma.fence.sync.aligned;"), "unknown instruction 'wgmma"),
        (kernel("griddepcontrol.wait;", arch=80), "needs sm_90, but the PTX is for sm_80"),
        (kernel("ld.shared.nc.u32 %r1, [%rd0];"), "do not go together"),
        (kernel("add.u32 %r1, %r0;"), "wrong number of operands"),
        (kernel("add.u32 %r1, %r0, %r77;"), "'%r77' is neither declared nor a constant"),
        (kernel("add.u32 %r1, %r0, %rd0;"), "'%rd0' is b64, but u32 is needed"),
        (kernel("mov.u32 %tid.x, 0;"), "cannot be written"),
        (kernel("bra nowhere;"), "unknown label"),
        (kernel("call missing;"), "cannot call 'missing'"),
        (kernel("", arch=100), "sm_100 cannot run on sm_90"),
        (kernel("mov.b32 %r1, {{%r0; } } .reg .b32 %x;"), "cannot read '}'"),
        (kernel("")[:-1], "lacks its closing brace"),
        ("", "no '.target'"),
        (b"\x7fELF", "not a cubin"),
    ],
    ids=lambda value: value if 0 < len(value) < 60 else "",
)
def test_bad_ptx_is_refused(code, message):
    with pytest.raises(InvalidPtx, match=message):
        launch(code)


def test_damaged_ptx_never_gives_another_kind_of_error():
    body = f"setp.lt.u32 %p0, %r0, 5; @%p0 bra end; {shared('st', OWN)} {SHUFFLE} end: {RESULT}"
    tokens = re.findall(
        r"[\w%.]+|\s+|.", kernel(body + "{ call f, (); }", TILE + ".func f() {ret;}")
    )
    driver, refused = emulated_driver(90), 0
    for n in range(len(tokens)):
        try:
            driver.function(driver.load("".join(tokens[:n] + tokens[n + 1 :])), "kernel")
        except DriverError:
            refused += 1
    assert refused > len(tokens) // 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": 0}, "outside the device's limits"),
        ({"grid": (1, 65536, 1)}, "outside the device's limits"),
        ({"block": (64, 32, 1)}, "outside the device's limits"),
        ({"block": 256, "directives": ".maxntid 128, 1, 1\n.minnctapersm 2"}, "larger than its"),
        ({"block": 32, "directives": ".reqntid 64"}, "not its .reqntid"),
        ({"shared": 228 << 10}, "dynamic shared bytes are too many"),
        ({"scalars": bytes(8)}, "takes 16 bytes of parameters, not 24"),
    ],
)
def test_bad_launches_are_refused(arguments, message):
    with pytest.raises(DriverError, match=message):
        run("", **arguments)
