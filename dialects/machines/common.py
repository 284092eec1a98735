"""The thresholds that are asked of any machine."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Machine:
    """A field with a default is alike on all machines; `Cpu` and `Gpu` give the others.

    Limits that only bound the compiler's own searches, or that protect accuracy, are no facts of a
    machine. They stand beside the code that they limit.
    """

    # Costs, in the time that reading one byte from memory takes.
    write_cost: float  # of writing one byte
    instruction_cost: float  # of one instruction on one element
    nest_cost: float = 1 << 16  # of another loop nest, whatever it does
    flop_cost: float  # of one operation inside a library call

    # Reductions: the sizes at which one way overtakes another.
    two_pass_row: int  # a row of this many elements is still at hand for a second sweep
    few_rows: int  # fewer rows than this do not fill the machine
    row_share: int  # such a row is cut into parts of about this many elements
    largest_row_share: int = 1 << 20  # ... or of at most this many, once there are enough parts
    few_columns: int = 32  # a reduction across fewer rows than this runs down each column
    column_share: int  # otherwise each part takes about this many rows ...
    enough_parts: int  # ... until there are this many parts, which fill the machine

    # Windows, and a GPU's scans, which become code that repeats work for each element.
    largest_scan: int = 1 << 16  # elements; beyond that, ATen's sequential scan is quicker
    short_scan: int = 16  # an axis along which each element can afford to reduce all before it
    scan_block: int = 32  # a longer axis is scanned in blocks of this many elements ...
    largest_square: int = 1 << 18  # ... unless the repeated work has no more elements than this
    largest_window: int = 64  # elements of a pooling window that are worth unrolling

    # Fusion.
    cheap_instructions: int = 16  # worth repeating to avoid a tensor in memory
    trivial_instructions: int = 6  # worth repeating for every element of a broadcast
    most_repeated_code: int = 256  # instructions, for all the slices that are read of a value
    repeated_traffic: float = 1.25  # what a repeated value may read, for each byte of its own
    long_run: int = 128  # elements over which a broadcast value stays the same and so costs little
    most_inlined_pieces: int = 4  # an inlined concatenation computes all pieces for every element
    most_nest_instructions: int = 1500  # a longer loop body spills registers and compiles slowly
    most_nest_operands: int = 48  # each takes a register for its address, and a stream of memory
    light_bytes: int = 1 << 19  # temporaries that a kernel may keep alive to share a launch
    most_kernel_nests: int = 24  # by then the launch is a small part of the kernel's time
    most_kernel_operands: int = 160  # their addresses fit well in the 4 KiB of CUDA's parameters

    # Loop nests.
    shortest_vector_loop: int = 8  # elements; a shorter axis leaves most lanes of a vector idle
    most_unrolled_pieces: int = 4  # of a concatenation, each of which repeats the loop's body
    most_tiles: int = 4  # loads that a nest transposes; more would not stay in the first cache

    # Memory.
    reuse_bytes: int = 1 << 16  # the allocator serves anything smaller from memory that is warm
    large_page_bytes: int = 1 << 22  # a product this large gets large pages from the runtime
    quick_copy_bytes: int = 1 << 14  # a kernel copies this as fast as torch sets up copy-on-write
    smallest_packed_mask: int = 4096  # elements, below which bits save less than a launch costs

    # Chains that run on blocks of rows.
    smallest_blocked_bytes: int  # of a product's result; a smaller one is not worth a loop
    fewest_block_rows: int  # whose products hide reading the weights and adding to their gradients
    cached_block_bytes: int  # a block this large is still in a cache for the next kernel

    # Collectives, in bytes of the whole, unsharded tensors.
    bucket_member_bytes: int  # beyond this, a message's latency is small beside copying its payload
    bucket_bytes: int  # a larger bucket would wait too long for its last member
    most_bucket_members: int = 128  # each is an operand of the kernel that fills the bucket
    overlap_window_bytes: int = 1 << 24  # extra memory that work may take to run beside a transfer
