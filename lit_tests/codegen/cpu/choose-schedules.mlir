// RUN: cat %S/../Inputs/schedules.mlir %S/../Inputs/odd-sizes.mlir | sed 's/{TARGET}/{melt.target = "cpu:znver5", melt.vector_bits = 512}/' > %t.mlir
// RUN: remelt-opt %t.mlir --fuse --plan-memory --choose-schedules | sed 's/ : i64//g' | filecheck %s

// Masks are free, so one loop of masked vectors does it all. A vector spans two registers.
// CHECK-LABEL: func.func @pointwise(
// CHECK: schedule = {nests = [{block = 4096, index_width = 32, kind = "pointwise",
// CHECK-SAME: loops = ["v0: parallel 100001"], prefetch_level = 1, sweeps = [{unroll = 0}], width = 32}],
// CHECK-SAME: parallel_work = 262144, shares = 1}

// The operands are large: the next tile is prefetched, and the result bypasses the caches.
// CHECK-LABEL: func.func @transpose(
// CHECK: schedule = {nests = [{across = "v0", block = 64, index_width = 32,
// CHECK-SAME: kind = "transpose", loops = ["v0: parallel 4096", "v1: parallel 768"],
// CHECK-SAME: prefetch_level = 1, prefetch_tiles = ["in0"], rows = 64, square = 16,
// CHECK-SAME: streaming = ["out0"], sweeps = [{unroll = 1}], tiled = ["in0"], width = 32}],
// CHECK-SAME: parallel_work = 262144, shares = 6}

// There are enough parts for the threads, so an item takes whole rows.
// CHECK-LABEL: func.func @welford_columns(
// CHECK: schedule = {nests = [{block = 0, index_width = 32, kind = "reduction",
// CHECK-SAME: loops = ["v0: split 4096", "v1: parallel 768"], prefetch_level = 1,
// CHECK-SAME: sweeps = [{prefetch = [{ahead = 512, load = "in0"}], unroll = 0}], width = 32}],
// CHECK-SAME: parallel_work = 262144, shares = 3}

// The root is kept. The second sweep, which loads nothing, prefetches the next row.
// CHECK-LABEL: func.func @persistent(
// CHECK: schedule = {nests = [{block = 4096, index_width = 32, keep = ["sqrt"],
// CHECK-SAME: kind = "persistent", loops = ["v0: parallel 4096", "v1: row 768"],
// CHECK-SAME: prefetch_level = 1, streaming = ["out0"],
// CHECK-SAME: sweeps = [{unroll = 1}, {prefetch = [{ahead = 768, load = "in0"}], unroll = 1}],
// CHECK-SAME: width = 32}],
// CHECK-SAME: parallel_work = 262144, shares = 6}

// The light sum takes in four registers at once.
// CHECK-LABEL: func.func @inner_outer(
// CHECK: schedule = {nests = [{block = 4096, index_width = 32, kind = "inner-outer",
// CHECK-SAME: loops = ["v0: split 4096", "v1: row 768"], prefetch_level = 1,
// CHECK-SAME: sweeps = [{prefetch = [{ahead = 512, load = "in0"}], unroll = 2}], width = 32}],
// CHECK-SAME: parallel_work = 262144, shares = 3}

// Only the columns can be shared out, so their blocks are short.
// CHECK-LABEL: func.func @scatter(
// CHECK: schedule = {nests = [{block = 256, index_width = 32, kind = "scatter",
// CHECK-SAME: loops = ["v0: split 4096", "v1: parallel 768"], prefetch_level = 1,
// CHECK-SAME: sweeps = [{prefetch = [{ahead = 512, load = "in2"}], unroll = 0}], width = 32}],
// CHECK-SAME: parallel_work = 262144, shares = 8}

// Rows start anywhere in a line, so the sweep is peeled for its streaming stores.
// CHECK-LABEL: func.func @odd_rows(
// CHECK: schedule = {nests = [{block = 0, index_width = 32, kind = "pointwise",
// CHECK-SAME: loops = ["v0: parallel 32768", "v1: parallel 250"], outer_blocks = [3], prefetch_level = 1,
// CHECK-SAME: streaming = ["out0"], sweeps = [{peel = "out0", peel_ahead = 3,
// CHECK-SAME: prefetch = [{ahead = 750, load = "in1"}], unroll = 1}], width = 32}],
// CHECK-SAME: parallel_work = 262144, shares = 8}

// The kept row is too long for the stack.
// CHECK-LABEL: func.func @long_rows(
// CHECK: schedule = {nests = [{block = 4096, index_width = 32, keep = ["exp"],
// CHECK-SAME: kind = "persistent", loops = ["v0: parallel 1024", "v1: row 20000"],
// CHECK-SAME: prefetch_level = 1, scratch = "heap", streaming = ["out0"],
// CHECK-SAME: sweeps = [{prefetch = [{ahead = 512, load = "in0"}], unroll = 1}, {unroll = 1}],
// CHECK-SAME: width = 32}],
// CHECK-SAME: parallel_work = 262144, shares = 8}

// A short row is prefetched several rows ahead, whatever its length turns out to be.
// CHECK-LABEL: func.func @dynamic_rows(
// CHECK: schedule = {nests = [{block = 4096, index_width = 32, kind = "reduction",
// CHECK-SAME: loops = ["v0: parallel 4096", "v1: row s0"], outer_blocks = [8], prefetch_level = 1,
// CHECK-SAME: sweeps = [{prefetch = [{ahead = "s0*8", load = "in0"}], unroll = 2}], width = 32}],
// CHECK-SAME: parallel_work = 262144, shares = 1}
