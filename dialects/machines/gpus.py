"""The GPUs that we know, by their compute capability."""

from dataclasses import KW_ONLY, dataclass

from .common import Machine

# These hold of every GPU, and the emitted code is right only with them.
WARP = 32  # threads
MOST_THREADS = 1024  # in a block
VECTOR_BYTES = 16  # the widest access of one thread
SECTOR_BYTES = 32  # the unit in which memory is read


@dataclass(frozen=True)
class Gpu(Machine):
    """The limits are NVIDIA's, and so nominal. The thresholds are alike for all GPUs."""

    ptx: int  # the first version of the PTX ISA that has it
    multiprocessors: int  # of its best-known card; this only tunes launch shapes
    shared_bytes: int  # the most that a block can have

    _: KW_ONLY
    write_cost: float = 1.0
    instruction_cost: float = 0.06
    flop_cost: float = 0.01
    two_pass_row: int = 8192
    few_rows: int = 128
    row_share: int = 8192
    column_share: int = 16
    enough_parts: int = 256
    smallest_blocked_bytes: int = 1 << 30
    fewest_block_rows: int = 4096
    cached_block_bytes: int = 0
    bucket_member_bytes: int = 1 << 22
    bucket_bytes: int = 1 << 25

    # Schedules.
    block_threads: int = 256  # several such blocks fit on a multiprocessor, whatever they need
    row_threads: int = MOST_THREADS // 2  # for one row; more would leave each too few registers
    resident_elements: int = 32  # the most of a row that one thread's registers hold
    preferred_elements: int = 16  # and what they hold if there is a choice
    busy_operands: int = 3  # with more large ones than this, a thread holds half as much of each
    short_row: int = 2 * WARP  # elements, of which a whole warp would leave each thread too few
    pointwise_elements: int = 8  # that a pointwise thread loads before it needs the first
    most_idle_threads: float = 1 / 8  # of a line, if its last block is to end with it
    loop_elements: int = 16  # that it loads in each trip of a loop over a long row
    loop_loads: int = 8  # the most accesses that those may take, each with an address in registers
    most_loaded_elements: int = 192  # of all operands, small ones too; more would spill
    tile_side: int = WARP  # of a transposed tile, whose lines are then one access of a warp
    large_tile_bytes: int = 8  # for each element of all tiles, up to which their side is doubled
    kept_rows: int = 2  # of values that wait in shared memory; more would leave room for few blocks
    exchange_bytes: int = 4096  # of shared memory, set aside for merging the results of warps
    merged_bytes: int = 32 << 10  # of columns in shared memory at one time; any block may have that
    most_decoded_rows: int = 8  # by quantised weights; more would wait for arithmetic, not memory

    # Attention.
    attention_threads: int = 4 * WARP
    attention_registers: int = 176  # of a thread's 255, for its fragments; with more, ptxas spills
    portable_shared_bytes: int = 99 << 10  # what a block may have on any card with tensor cores
    deepest_head: int = 256  # a deeper one's sums would not fit in registers
    fewest_blocked_queries: int = 16  # fewer would leave most rows of a fragment idle
    fewest_blocked_keys: int = 16

    @property
    def filling_threads(self) -> int:
        """Threads that keep the whole device busy."""
        return MOST_THREADS * self.multiprocessors


GPUS = {
    "sm_75": Gpu(63, 40, 64 << 10),
    "sm_80": Gpu(70, 108, 163 << 10),
    "sm_86": Gpu(71, 72, 99 << 10),
    "sm_87": Gpu(74, 16, 163 << 10),
    "sm_89": Gpu(78, 128, 99 << 10),
    "sm_90": Gpu(78, 132, 227 << 10),
    "sm_100": Gpu(86, 148, 227 << 10),
    "sm_103": Gpu(88, 148, 227 << 10),
    "sm_110": Gpu(90, 20, 227 << 10),
    "sm_120": Gpu(87, 170, 99 << 10),
    "sm_121": Gpu(88, 48, 99 << 10),
}
