// RUN: cat %S/../Inputs/schedules.mlir %S/../Inputs/odd-sizes.mlir | sed 's/{TARGET}/{melt.target = "cuda:sm_90"}/' > %t.mlir
// RUN: remelt-opt %t.mlir --fuse --plan-memory --choose-schedules | sed 's/ : i64//g' | filecheck %s

// The general variant, which comes first, has no vectors.
// CHECK-LABEL: func.func @pointwise(
// CHECK: schedule = {general = [{index_width = 32, kind = "pointwise",
// CHECK-SAME: loops = ["v0: parallel 100001"], threads = 256, unroll = 1, width = 1}],
// CHECK-SAME: nests = [{index_width = 32, kind = "pointwise", loops = ["v0: parallel 100001"],
// CHECK-SAME: threads = 256, unroll = 1, width = 4}]}

// With vectors, the tile is twice as large.
// CHECK-LABEL: func.func @transpose(
// CHECK: schedule = {general = [{across = "v0", index_width = 32, kind = "transpose",
// CHECK-SAME: loops = ["v0: parallel 4096", "v1: parallel 768"], threads = 256, tile = 32,
// CHECK-SAME: tiled = ["in0"], width = 1}],
// CHECK-SAME: nests = [{across = "v0", index_width = 32, kind = "transpose",
// CHECK-SAME: loops = ["v0: parallel 4096", "v1: parallel 768"], threads = 256, tile = 64,
// CHECK-SAME: tiled = ["in0"], width = 4}]}

// A team runs down each column of a part.
// CHECK-LABEL: func.func @welford_columns(
// CHECK: schedule = {general = [{index_width = 32, kind = "reduction",
// CHECK-SAME: loops = ["v0: split 4096", "v1: parallel 768"], team = 4, threads = 256, unroll = 8,
// CHECK-SAME: width = 1}],
// CHECK-SAME: nests = [{index_width = 32, kind = "reduction",
// CHECK-SAME: loops = ["v0: split 4096", "v1: parallel 768"], team = 16, threads = 256, unroll = 4,
// CHECK-SAME: width = 4}]}

// A warp holds the row in its registers.
// CHECK-LABEL: func.func @persistent(
// CHECK: schedule = {general = [{index_width = 32, kind = "persistent",
// CHECK-SAME: loops = ["v0: parallel 4096", "v1: row 768"], team = 32, threads = 256, unroll = 8,
// CHECK-SAME: width = 1}],
// CHECK-SAME: nests = [{index_width = 32, kind = "persistent",
// CHECK-SAME: loops = ["v0: parallel 4096", "v1: row 768"], resident = true, team = 32,
// CHECK-SAME: threads = 256, unroll = 6, width = 4}]}

// The columns are resident too, and a larger block has more teams to share a part.
// CHECK-LABEL: func.func @inner_outer(
// CHECK: schedule = {general = [{index_width = 32, kind = "inner-outer",
// CHECK-SAME: loops = ["v0: split 4096", "v1: row 768"], team = 256, threads = 256, unroll = 8,
// CHECK-SAME: width = 1}],
// CHECK-SAME: nests = [{index_width = 32, kind = "inner-outer",
// CHECK-SAME: loops = ["v0: split 4096", "v1: row 768"], merged_bytes = 32768, resident = true,
// CHECK-SAME: team = 32, threads = 512, unroll = 6, width = 4}]}

// Atomic additions take no vectors. Nothing is assumed, so there is no general variant.
// CHECK-LABEL: func.func @scatter(
// CHECK: schedule = {nests = [{index_width = 32, kind = "scatter",
// CHECK-SAME: loops = ["v0: split 4096", "v1: parallel 768"], threads = 256, unroll = 8,
// CHECK-SAME: width = 1}]}

// Rows of 250 allow vectors of 2.
// CHECK-LABEL: func.func @odd_rows(
// CHECK: schedule = {general = [{index_width = 32, kind = "pointwise",
// CHECK-SAME: loops = ["v0: parallel 32768", "v1: parallel 250"], threads = 256, unroll = 8,
// CHECK-SAME: width = 1}],
// CHECK-SAME: nests = [{index_width = 32, kind = "pointwise",
// CHECK-SAME: loops = ["v0: parallel 32768", "v1: parallel 250"], threads = 256, unroll = 4,
// CHECK-SAME: width = 2}]}

// The row is too long for registers, and waits in shared memory.
// CHECK-LABEL: func.func @long_rows(
// CHECK: schedule = {general = [{index_width = 32, kind = "persistent",
// CHECK-SAME: loops = ["v0: parallel 1024", "v1: row 20000"], team = 512, threads = 512,
// CHECK-SAME: unroll = 8, width = 1}],
// CHECK-SAME: nests = [{index_width = 32, keep = ["exp"], kind = "persistent",
// CHECK-SAME: loops = ["v0: parallel 1024", "v1: row 20000"], team = 512, threads = 512,
// CHECK-SAME: unroll = 4, width = 4}]}

// With one sweep, a loop is as good as assuming that the row stays short.
// CHECK-LABEL: func.func @dynamic_rows(
// CHECK: schedule = {general = [{index_width = 32, kind = "reduction",
// CHECK-SAME: loops = ["v0: parallel 4096", "v1: row s0"], team = 32, threads = 256, unroll = 4,
// CHECK-SAME: width = 1}],
// CHECK-SAME: nests = [{index_width = 32, kind = "reduction",
// CHECK-SAME: loops = ["v0: parallel 4096", "v1: row s0"], team = 32, threads = 256, unroll = 1,
// CHECK-SAME: width = 4}]}
