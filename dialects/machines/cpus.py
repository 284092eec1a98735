"""The CPUs that we know, by LLVM's names.

Code is generated for the architecture's baseline plus exactly a CPU's `features`; the name only
tunes it. So the list that a bundle checks at load is complete by construction.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..dtypes import BF16, I8, DType
from .common import Machine

LINE_BYTES = 64  # of the caches; where lines are longer, this divides them


class Core(NamedTuple):
    """What one core can do. `benchmarks/machine.py` prints this for the host."""

    gflops: float  # of f32 multiply-adds from registers, each counted as two
    fma_chains: int  # independent multiply-adds that it takes to reach that: units times latency
    cache_kib: tuple[int, ...]  # the first level first; other cores may share the last
    bandwidths: tuple[float, ...]  # GB/s of reading from each level, and then from memory
    launch_us: float  # to start and join a parallel region whose threads are awake


class ConvolutionCosts(NamedTuple):
    """In multiply-adds of whole vectors. They are fitted to timed schedules on Zen 5."""

    load: float = 0.2  # of a tile, though it is hidden
    chain: float = 3  # in steps: adding a tile to sums that wait in memory
    transform: float = 8  # of each vector that Winograd's method forms
    patch_vector: float = 10  # packing one of an image ...
    short_run_bytes: float = 32  # ... which takes twice as long from runs of memory this short
    filter_vector: float = 14  # packing one, which is usually transposed
    panel_vector: float = 4  # reading one that was packed ahead
    spilled_line: float = 3.5  # of the workspace, that the second cache cannot hold
    block: float = 500  # starting on one of a box
    idle_items: float = 0.5  # at the end, threads wait for one another about so long
    most_bytes: int = 1 << 21  # a larger workspace must gain in proportion, since budgets count it


class NestCosts(NamedTuple):
    """In instructions on one register. They are fitted to timed schedules on Zen 5."""

    byte: float = 0.63  # of an operand that comes from memory
    vector: float = 1  # an instruction, as an operation counts them
    scalar: float = 0.85
    trip: float = 3.9  # of a loop
    access: float = 0.5  # a load or a store
    masked_access: float = 3
    shuffled_access: float = 10  # for the first register of its run, and a `shuffle` for each other
    permuted_access: float = 12  # with indices that are computed
    gathered_lane: float = 8
    index_function: float = 0.6  # a division, a remainder or an extreme
    shuffle: float = 1.6
    halving: float = 3.6  # of the lanes that are reduced, and waiting for that
    jump: float = 3  # to another place in a large operand
    tile: float = 6  # to start on filling or emptying one
    spilled_tile: float = 3  # for each of its vectors, if the first cache cannot hold all tiles
    hidden_share: float = 0.3  # so much of the memory's time passes for arithmetic at no cost
    worth_staging: float = 0.85  # of the usual instructions, which repays a longer kernel


@dataclass(frozen=True, kw_only=True)
class Cpu(Machine):
    """The thresholds come from benchmarks on Zen 3 and Zen 5.

    `_cpu` scales those without a default to each CPU's caches. The others serve all CPUs alike.
    """

    name: str
    features: tuple[str, ...]  # of the instruction set, which generated code may use
    vector_bits: int
    core: Core

    write_cost: float = 1.5
    instruction_cost: float = 0.1
    flop_cost: float = 0.12
    few_rows: int = 8
    row_share: int = 16384
    column_share: int = 32
    enough_parts: int = 64
    smallest_blocked_bytes: int = 1 << 25
    fewest_block_rows: int = 256
    bucket_member_bytes: int = 1 << 18
    bucket_bytes: int = 1 << 22

    # Reductions.
    fewest_slabs: int = 16  # copies of a guest's result, each of which only one thread can fill
    slab_share: int = 16  # elements for each cell of a copy, so that writing it does not show
    staged_lane_use: float = 0.7  # what is left of the lanes, once short rows are transposed
    longest_cached_column: int = 256  # a few vectors of such columns stay in the first two levels

    # Ordering, and where ATen's comparisons take over.
    most_selected: int = 16  # elements that `topk` takes, each in two sweeps of their own
    longest_selection: int = 8  # vectors of a row for each of them; ATen's heap then rarely changes
    longest_sort: int = 16  # vectors of a row, in which each element is compared with every other
    fewest_settled: int = 256  # elements, which repay the host's look at whether any are tied

    # Threads.
    parallel_work: int = 1 << 18  # about as many instructions repay waking the other threads
    parallel_words: int = 1 << 16  # likewise, words drawn from the random generator
    enough_items: int = 64  # pieces of work that any usual number of threads can share evenly
    longest_item: int = 1 << 14  # elements of a row that is not worth cutting, if there are enough
    share_bytes: int  # a smaller kernel gives each thread one share, which may be cached
    most_shares: int = 8  # for each thread; each one starts with nothing prefetched

    # Runs of kernels.
    run_slack_bytes: int = 1 << 18  # by which they may raise the peak, as a small workspace does
    most_arena_bytes: int = 1 << 24  # glibc would map one of twice that anew for each call

    # Vector loops.
    heavy_instructions: int = 16  # for each element, from which their latency limits a loop
    light_registers: int = 2  # that a value spans, so that their chains of instructions overlap
    heavy_registers: int = 4  # likewise in a heavy loop
    heaviest_instructions: int = 128  # a longer body overlaps enough in itself, and would spill
    softmax_instructions: int = 20  # that an online softmax adds for each element
    reduction_registers: int = 4  # taken in at once, to hide the latency of a light reduction ...
    light_reduction: int = 12  # ... which has at most this many instructions for each element
    most_idle_lanes: float = 1 / 8  # of a row's elements, beyond which narrower vectors are faster
    small_nest: int = 1 << 14  # elements, below which more code costs more than it gains
    nest: NestCosts = field(default_factory=NestCosts)

    # Caches.
    block_elements: int  # of f32, which stay in the first level with their results
    shortest_block: int = 256  # elements, which repay finding out where a block lies
    shortest_item_run: int = 512  # neighbours in memory that an item should take of each operand
    first_level_tile_bytes: int  # of a staged nest, which leave room there for what streams by
    wide_tile_bytes: int = 1 << 13  # up to which those are two registers wide
    tile_side: int = 64  # of a transposed tile, whose f32 then fill half of a small first level
    kept_bytes: int  # what a thread may keep between sweeps, in the second level
    worth_keeping: int = 4  # instructions; keeping a value takes a store and a load
    stack_bytes: int = 1 << 16  # of scratch, which even a small thread's stack can spare
    prefetched_bytes: int  # an operand this large comes from beyond the second level
    prefetch_level: int  # the cache to prefetch into
    prefetch_distance: int = 2048  # bytes that are used while a line arrives from memory
    next_row_bytes: int = 1 << 16  # of all operands; a row this short is fetched a whole row ahead
    cached_matrix_bytes: int  # likewise a matrix that is swept by columns, in the second level
    most_lookups_ahead: int = 32  # rows, whose reads from memory a core can have under way
    rows_ahead: int = 3  # short rows, which take about as long as a read from memory
    streaming_bytes: int  # a kernel that touches more pushes its own results out of the last level
    streamed_bytes: int  # a smaller result of such a kernel may well stay there
    shortest_peeled: int = 512  # bytes of a row, both of whose ends are ordinary stores

    # Matrix products.
    matrix_unit_types: tuple[str, ...]  # the library multiplies these faster than vectors can ...
    smallest_matrix_side: int = 32  # ... once every side fills two of the units' tiles
    packed_bytes: int  # of an operand, which stay in the second level while the other streams by
    packed_byte_work: int = 32  # multiply-adds; a small product gains nothing from large blocks
    workspace_blocks: int = 4  # the room of so many holds all operands and the unfinished sums
    deepest_block: int = 8192  # elements of the inner axis, so that a few rows stay in the cache
    widest_block: int = 1536  # rows or columns, beyond which a larger block gains nothing
    stolen_rows: int = 64  # the fewest that repay packing the block of a slower thread again
    # What moving an element costs, as multiply-adds: read by a tile, packed, and as a waiting sum.
    reading_cost: float = 4
    packing_cost: float = 14
    waiting_cost: float = 40
    shared_line_cost: float = 1024  # of a cache line of the result that two items write
    launch_cost: float = 1 << 18  # of another kernel, likewise
    usual_block: tuple[int, int] = (1024, 256)  # rows and columns, before a schedule is chosen
    short_run_bytes: int = 512  # runs of memory this short cost twice as much as long ones
    few_product_rows: int = 64  # up to which packing them is cheaper than packing the weights
    steps_ahead: int = 8  # of a tile, which take as long as a read from the second level
    shortest_unstreamed: int = 64  # steps; so long a tile hides reading the result's lines first
    lines_ahead: int = 16  # rows or steps by which packing prefetches a large operand
    longest_product_row: int = 512  # an epilogue may reduce such a row, which one block must hold
    most_products: int = 3  # in one kernel, where each narrows the blocks of the others
    product_share_side: int = 128  # a smaller block of the result spends too long on packing
    enough_product_shares: int = 16  # with fewer such blocks, the inner axis is cut into parts ...
    shortest_product_part: int = 1024  # ... so long that adding them up does not show ...
    smallest_split_product: int = 1 << 24  # ... if so many multiply-adds hide another launch

    # Weights that are packed ahead.
    streamed_rows: int = 4  # for so few, dot tiles read a weight as it lies at the speed of memory
    streamed_steps_ahead: int = 32  # of such a tile, which take as long as a read from memory
    smallest_streamed_weight: int = 1 << 16  # elements, that repay a program for so few rows
    streamed_bytes_ahead: int = 8192  # likewise, of a dot tile
    streamed_columns: int = 96  # of an item, which repay starting on it
    streaming_cost: float = 32  # of an element from memory, as multiply-adds

    # Attention.
    fewest_blocked_queries: int = 16  # with fewer, saved scores take less than the keys do ...
    fewest_blocked_keys: int = 32  # ... and with fewer keys, than the queries
    most_dot_queries: int = 8  # for which dot tiles are quicker than transposing the keys
    attention_block: tuple[int, int] = (48, 288)  # queries by keys; more queries would skip less
    attention_item_queries: int = 384  # which repay transposing the keys

    # Convolutions.
    usual_channels: int = 64  # in a block, and columns likewise, before a schedule is chosen
    narrow_groups: tuple[int, ...] = (1, 2, 4)  # channels; from 8 on, the library is faster
    widest_window: int = 4096  # places; a vector for each, with its neighbours', must be packed ...
    most_filter_steps: int = 4096  # ... and so must the filter for all taps of a few channels
    most_skipped: int = 16  # places that a stride passes, for each that the window spans
    convolution_bytes: int  # of workspace, which the second level holds beside what streams by
    convolution: ConvolutionCosts = field(default_factory=ConvolutionCosts)

    @property
    def is_arm(self) -> bool:
        return "neon" in self.features

    @property
    def lanes(self) -> int:
        """Of 32 bits, in one register."""
        return self.vector_bits // 32

    @property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or "avx512f" in self.features else 16

    @property
    def panel_vectors(self) -> tuple[int, ...]:
        """The widths of the tiles that make the best use of its registers, the very best first."""
        return (3, 4) if self.vector_registers == 32 else (2, 3)

    def dot_group(self, dtype: DType) -> int:
        """How many such elements one lane of its dot product takes. It is 1 if it has none."""
        wanted = {BF16: {"avx512bf16"}, I8: {"avx512vnni", "avxvnni"}}.get(dtype, set())
        return 1 if wanted.isdisjoint(self.features) else 4 // dtype.bytes

    @property
    def has_fma(self) -> bool:
        return self.is_arm or "fma" in self.features

    @property
    def has_masked_loads(self) -> bool:
        """Of 32 or 64 bits in a lane. Without them, each lane is loaded by itself."""
        return "avx" in self.features

    @property
    def has_free_masks(self) -> bool:
        """Whether a masked load or store costs no more than a whole one."""
        return self.vector_bits == 512 and "avx512f" in self.features

    def can_mask(self, dtype: DType) -> bool:
        """Whether it has masked loads and stores of such elements."""
        return "avx512bw" in self.features or (self.has_masked_loads and dtype.bytes >= 4)

    def can_permute(self, dtype: DType) -> bool:
        """Whether we shuffle such elements by indices that are computed."""
        return "avx2" in self.features and dtype.bytes <= 4

    @property
    def prefers_planar_weight_gradient(self) -> bool:
        """With AVX2, oneDNN is up to a third faster so."""
        return self.vector_bits == 256


def _nominal(fma_bits: int, fma_chains: int, *cache_kib: int) -> Core:
    """A core that is not measured, from the bits that it multiplies and adds in a cycle.

    The arguments are those of the family's most common part. The rest are round figures: 3 GHz,
    as many bits loaded in a cycle as multiplied, and half of the rate for each level further out.
    """
    first = 3.0 * fma_bits / 8
    bandwidths = (*(first / 2**level for level in range(len(cache_kib))), 10.0)
    return Core(3.0 * 2 * fma_bits / 32, fma_chains, cache_kib, bandwidths, 2.0)


_SSE2 = ("sse", "sse2")
_SSE4 = (*_SSE2, "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_AVX = (*_SSE4, "avx")
_AVX2 = (*_AVX, "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512cd", "avx512dq", "avx512bw", "avx512vl")
_VBMI = (*_AVX512, "avx512vbmi")
_NEON = ("fp-armv8", "neon")

# The portable x86 names, the most capable first.
X86_LEVELS = ("x86-64-v4", "x86-64-v3", "x86-64-v2", "x86-64")

# Without a fused instruction, a multiplication and an addition count as one multiply-add.
_OLD_X86 = _nominal(128, 8, 32, 256, 4096)
_SKYLAKE_SERVER = _nominal(1024, 8, 32, 1024, 28160)
_ICE_LAKE = Core(184, 8, (48, 1280, 49152), (219, 117, 27, 10), 1.0)  # measured, on a shared Xeon
_GOLDEN_COVE = _nominal(1024, 8, 48, 2048, 61440)
_ZEN_3 = _nominal(512, 8, 32, 512, 32768)._replace(gflops=101)  # only that rate is measured
_ZEN_5 = Core(198, 8, (48, 1024, 32768), (407, 146, 97, 20), 0.7)  # measured, on a shared EPYC
_SMALL_ARM = _nominal(256, 8, 32, 256, 2048)
_NEOVERSE_N = _nominal(256, 8, 64, 1024, 32768)
_NEOVERSE_V = _nominal(512, 16, 64, 1024, 32768)
_APPLE = _nominal(512, 16, 128, 12288)

_VNNI_BF16, _ARM_BF16 = "avx512vnni avx512bf16", "bf16"
# Instructions that multiply small matrices, and their types. Only the library uses them.
_MATRIX_UNITS = {"amx": ("bf16", "i8"), "amx-fp16": ("f16",), "bf16": ("bf16",)}

# The names of a family, its features, what else it has for products, and its core.
# fmt: off
_FAMILIES = [
    ("x86-64 nocona core2 penryn bonnell atom k8 opteron amdfam10 barcelona btver1",
     _SSE2, "", _OLD_X86),
    ("x86-64-v2 nehalem corei7 westmere silvermont goldmont goldmont-plus tremont",
     _SSE4, "", _OLD_X86),
    ("sandybridge ivybridge btver2 bdver1 bdver2 bdver3", _AVX, "", _OLD_X86),
    ("x86-64-v3 haswell core-avx2 broadwell skylake knl knm bdver4",
     _AVX2, "", _nominal(512, 10, 32, 256, 8192)),
    ("alderlake raptorlake meteorlake arrowlake arrowlake-s lunarlake pantherlake wildcatlake",
     _AVX2, "avxvnni", _nominal(512, 8, 48, 1280, 18432)),
    ("gracemont sierraforest grandridge clearwaterforest",
     _AVX2, "avxvnni", _nominal(256, 6, 32, 2048)),
    ("x86-64-v4 skylake-avx512 skx", _AVX512, "", _SKYLAKE_SERVER),
    ("cascadelake", _AVX512, "avx512vnni", _SKYLAKE_SERVER),
    ("cooperlake", _AVX512, _VNNI_BF16, _SKYLAKE_SERVER),
    ("cannonlake", _VBMI, "", _nominal(512, 4, 32, 256, 4096)),
    ("icelake-client tigerlake rocketlake", _VBMI, "avx512vnni", _nominal(512, 4, 48, 512, 8192)),
    ("icelake-server", _VBMI, "avx512vnni", _ICE_LAKE),
    ("sapphirerapids emeraldrapids", _VBMI, f"{_VNNI_BF16} amx", _GOLDEN_COVE),
    ("graniterapids graniterapids-d diamondrapids",
     _VBMI, f"{_VNNI_BF16} amx amx-fp16", _GOLDEN_COVE),
    ("novalake", _VBMI, _VNNI_BF16, _GOLDEN_COVE),
    ("znver1", _AVX2, "", _nominal(256, 5, 32, 512, 8192)),
    ("znver2", _AVX2, "", _nominal(512, 10, 32, 512, 16384)),
    ("znver3", _AVX2, "", _ZEN_3),
    ("znver4", _VBMI, _VNNI_BF16, _nominal(512, 4, 32, 1024, 32768)),
    ("znver5", _VBMI, _VNNI_BF16, _ZEN_5),
    ("generic a64fx carmel cortex-a53 cortex-a57 cortex-a72 cortex-a73 thunderx2t99",
     _NEON, "", _SMALL_ARM),
    ("cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a78ae",
     _NEON, "", _SMALL_ARM),
    ("cortex-a510 cortex-a520 cortex-a710 cortex-a715 cortex-a720 cortex-a725",
     _NEON, _ARM_BF16, _SMALL_ARM),
    ("neoverse-n1 tsv110", _NEON, "", _NEOVERSE_N),
    ("neoverse-n2 neoverse-n3 cobalt-100 ampere1 ampere1a ampere1b fujitsu-monaka",
     _NEON, _ARM_BF16, _NEOVERSE_N),
    ("cortex-x1", _NEON, "", _NEOVERSE_V),
    ("""neoverse-v1 neoverse-v2 neoverse-v3 neoverse-v3ae grace gb10 olympus cortex-x2 cortex-x3
     cortex-x4 cortex-x925""", _NEON, _ARM_BF16, _NEOVERSE_V),
    ("apple-m1", _NEON, "", _APPLE),
    ("apple-m2 apple-m3 apple-m4 apple-m5 oryon-1", _NEON, _ARM_BF16, _APPLE),
]
# fmt: on


def _cpu(name: str, features: tuple[str, ...], for_products: str, core: Core) -> Cpu:
    extras = for_products.split()
    first, second, last = (core.cache_kib[level] << 10 for level in (0, 1, -1))
    if name in X86_LEVELS:  # it may be any CPU, and bypassing a large cache would cost the most
        last = 32 << 20
    block = 1 << (first // 8).bit_length() - 1  # the power of two that fills at most half of it
    return Cpu(
        name=name,
        features=(*features, *(name for name in extras if name not in _MATRIX_UNITS)),
        # AVX without AVX2 has no wide integers, and so counts as 128 bits.
        vector_bits=512 if "avx512f" in features else 256 if "avx2" in features else 128,
        core=core,
        two_pass_row=block,
        block_elements=block,
        first_level_tile_bytes=first * 2 // 3,
        kept_bytes=min(second, 1 << 19),  # more than Zen 3's is untried
        cached_matrix_bytes=min(second, 1 << 20) // 4,
        prefetched_bytes=max(second, 1 << 20),  # likewise less than Zen 5's
        share_bytes=last // 8,
        cached_block_bytes=min(last // 4, 8 << 20),  # more cores share a larger last level
        streaming_bytes=last * 3 // 4,
        streamed_bytes=last * 3 // 32,
        prefetch_level=1 if name == "znver5" else 2,  # 1 gains 4% there, and is untried elsewhere
        packed_bytes=min(second, 2 << 20) * 3 // 8,
        convolution_bytes=min(second, 2 << 20) * 3 // 4,
        matrix_unit_types=tuple(dtype for unit in extras for dtype in _MATRIX_UNITS.get(unit, ())),
    )


CPUS = {name: _cpu(name, *family[1:]) for family in _FAMILIES for name in family[0].split()}
