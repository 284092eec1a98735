// RUN: remelt-opt %s --split-input-file --lower-kernels --verify-diagnostics

// Schedules from which no right code for a CPU can be built.

!t = tensor<64x100xf32>
func.func @general_variant(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'general' is only for a GPU}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}]}],
      general = [{kind = "pointwise", index_width = 32, loops = ["v1: parallel 6400"], width = 8,
      block = 64, sweeps = [{unroll = 1}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @shares(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'shares' is 0, but must be an integer from 1 to 64}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 0, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @parallel_work(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'parallel_work' is -1, but must be an integer of at least 0}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = -1, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @width(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].width' is 12, but must be a power of two from 1 to 32}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 12, block = 64,
      sweeps = [{unroll = 1}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!s = tensor<64x64xi1>
!t = tensor<512xui8>
!r = tensor<64x1xi1>
!flat = tensor<4096xi1>
func.func @width_of_a_mask(%x: !s, %y: !t, %z: !r) {
  // expected-error @below {{schedule field 'nests[0].width' is 4, but a vector must fill a byte of a mask}}
  %0:2 = "melt.fusion"(%x, %y, %z) ({ ^bb0(%a: !s):
    %f = "melt.reshape"(%a) : (!s) -> !flat
    %r = "melt.pack_bits"(%f) : (!flat) -> !t
    %q = "melt.reduce"(%a) {kind = "max", axes = [1]} : (!s) -> !r
    "melt.yield"(%r, %q) : (!t, !r) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "reduction",
      index_width = 32, loops = ["v0: parallel 64", "v1: row 64"], width = 4, block = 64,
      sweeps = [{unroll = 1}]}]}}
    : (!s, !t, !r) -> (!t, !r)
  return
}

// -----

!t = tensor<64xf32>
!i = tensor<64xi64>
func.func @colliding_lanes(%x: !t, %y: !t, %z: !i, %u: !t) {
  // expected-error @below {{schedule field 'nests[0].width' is 8, but two lanes might add to one element}}
  %0 = "melt.fusion"(%x, %y, %z, %u) ({ ^bb0(%a: !t, %b: !t, %c: !i):
    %r = "melt.scatter"(%a, %b, %c) {map = ["i0"], combine = "add"} : (!t, !t, !i) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "scatter",
      index_width = 32, loops = ["v0: split 64"], width = 8, block = 64, sweeps = [{unroll = 1}]}]}}
    : (!t, !t, !i, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @block(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].block' is 16, but must be a power of two from 32 to 65536}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 16, sweeps = [{unroll = 4}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!s = tensor<64x100xf32>
!t = tensor<64x1xf32>
func.func @no_cascade(%x: !s, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].block' is 0, but must be a power of two from 8 to 65536}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "reduction",
      index_width = 32, loops = ["v0: parallel 64", "v1: row 100"], width = 8, block = 0,
      sweeps = [{unroll = 1}]}]}}
    : (!s, !t) -> !t
  return
}

// -----

!s = tensor<64x100xf32>
!t = tensor<64x1xf32>
func.func @sweeps(%x: !s, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].sweeps' needs one entry for each sweep: 1, not 0}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "reduction",
      index_width = 32, loops = ["v0: parallel 64", "v1: row 100"], width = 8, block = 64,
      sweeps = []}]}}
    : (!s, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @unroll(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].sweeps[0].unroll' is 3, but must be one of [0, 1, 2, 4, 8]}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 3}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @scratch(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].scratch' is 'cache', but must be 'stack' or 'heap'}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}],
      scratch = "cache"}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100000xf32>
!r = tensor<64x1xf32>
func.func @large_scratch(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].scratch' is 'stack', but the kept values may be too large for it}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %s = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!t) -> !r
    %v = "melt.view"(%s) {map = ["d0", 0]} : (!r) -> !t
    %r = "melt.elementwise"(%a, %v) {fn = "sub"} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "persistent",
      index_width = 32, loops = ["v0: parallel 64", "v1: row 100000"], width = 8, block = 64,
      sweeps = [{unroll = 1}, {unroll = 1}], keep = ["in0"]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @prefetch_level(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].prefetch_level' is 3, but must be an integer from 1 to 2}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}],
      prefetch_level = 3}]}}
    : (!t, !t) -> !t
  return
}

// -----

!s = tensor<96x64xf32>
!t = tensor<64x96xf32>
func.func @strided_prefetch(%x: !s, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].sweeps[0].prefetch[0].load' is 'in0', but must be one of ['out0']}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.view"(%a) {map = ["d1", "d0"]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "transpose",
      index_width = 32, loops = ["v0: parallel 64", "v1: parallel 96"], width = 8, block = 64,
      sweeps = [{unroll = 1, prefetch = [{load = "in0", ahead = 8}]}], across = "v0", tiled = ["in0"],
      rows = 64, square = 8}]}}
    : (!s, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @unknown_size(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].sweeps[0].prefetch[0].ahead' is s7, but the nest has no such size}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1,
      prefetch = [{load = "in0", ahead = "s7"}]}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @far_prefetch(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].sweeps[0].prefetch[0].ahead' is 1125899906842624, but that is too far}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1,
      prefetch = [{load = "in0", ahead = 1125899906842624}]}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @streaming_operand(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].streaming[0]' is 'in0', but must be one of ['out0']}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}],
      streaming = ["in0"]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @streaming_on_arm(%x: !t, %y: !t) attributes {melt.target = "cpu:generic"} {
  // expected-error @below {{schedule field 'nests[0].streaming' is only for x86}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}],
      streaming = ["out0"]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!s = tensor<64x100xf32>
!t = tensor<64x1xf32>
func.func @peeled_reduction(%x: !s, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].sweeps[0].peel' is 'out0', but the vectors of this sweep cannot start anywhere}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "reduction",
      index_width = 32, loops = ["v0: parallel 64", "v1: row 100"], width = 8, block = 64,
      sweeps = [{unroll = 1, peel = "out0"}]}]}}
    : (!s, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @peel_without_streaming(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].sweeps[0].peel' is 'out0', but nothing in the nest allows that}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1,
      peel = "out0"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @unrolled_peel(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].sweeps[0].unroll' is 2, but a peeled sweep must have 1}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 2,
      peel = "out0"}], streaming = ["out0"]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @peel_ahead_alone(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].sweeps[0].peel_ahead' is 2, but the sweep is not peeled}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1,
      peel_ahead = 2}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!s = tensor<96x64xf32>
!t = tensor<64x96xf32>
func.func @square(%x: !s, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].square' is 32, but must be a power of two from 2 to 16}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.view"(%a) {map = ["d1", "d0"]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "transpose",
      index_width = 32, loops = ["v0: parallel 64", "v1: parallel 96"], width = 8, block = 64,
      sweeps = [{unroll = 1}], across = "v0", tiled = ["in0"], rows = 64, square = 32}]}}
    : (!s, !t) -> !t
  return
}

// -----

!s = tensor<96x64xf32>
!t = tensor<64x96xf32>
func.func @rows(%x: !s, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].square' is 8, but must not exceed 'rows' or 'block'}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.view"(%a) {map = ["d1", "d0"]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "transpose",
      index_width = 32, loops = ["v0: parallel 64", "v1: parallel 96"], width = 8, block = 64,
      sweeps = [{unroll = 1}], across = "v0", tiled = ["in0"], rows = 4, square = 8}]}}
    : (!s, !t) -> !t
  return
}

// -----

!s = tensor<96x64xf32>
!t = tensor<64x96xf32>
func.func @large_tile(%x: !s, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].rows' is 4096, but tiles of 64 columns then take 1048576 bytes of the stack}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.view"(%a) {map = ["d1", "d0"]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "transpose",
      index_width = 32, loops = ["v0: parallel 64", "v1: parallel 96"], width = 8, block = 64,
      sweeps = [{unroll = 1}], across = "v0", tiled = ["in0"], rows = 4096, square = 8}]}}
    : (!s, !t) -> !t
  return
}

// -----

!s = tensor<96x64xf32>
!t = tensor<64x96xf32>
func.func @prefetch_tiles(%x: !s, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].prefetch_tiles[0]' is 'out0', but must be one of ['in0']}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.view"(%a) {map = ["d1", "d0"]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "transpose",
      index_width = 32, loops = ["v0: parallel 64", "v1: parallel 96"], width = 8, block = 64,
      sweeps = [{unroll = 1}], across = "v0", tiled = ["in0"], rows = 64, square = 8,
      prefetch_tiles = ["out0"]}]}}
    : (!s, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @outer_blocks(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].outer_blocks' needs one entry for each outer parallel loop: 0, not 1}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{index_width = 32, block = 64,
      sweeps = [{unroll = 0}], kind = "pointwise", loops = ["v1: parallel 6400"], width = 8, outer_blocks = [2]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @no_lookup(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].lookups_ahead' is 4, but no index picks a row}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{index_width = 32, block = 64,
      sweeps = [{unroll = 0}], kind = "pointwise", loops = ["v1: parallel 6400"], width = 8, lookups_ahead = 4}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @no_scan(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].scanned_columns' is 64, but the nest does not just scan columns}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{index_width = 32, block = 64,
      sweeps = [{unroll = 0}], kind = "pointwise", loops = ["v1: parallel 6400"], width = 8, scanned_columns = 64}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @few_scanned_columns(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].scanned_columns' is 4, but must be}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.scan"(%a) {kind = "sum", axis = 0} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{index_width = 32, block = 64,
      sweeps = [{unroll = 0}], kind = "scan", loops = ["v0: row 64", "v1: parallel 100"], width = 8, scanned_columns = 4}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @product_out_of_order(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].width' is 8, but a product of floats is formed in order}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.scan"(%a) {kind = "prod", axis = 1} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{index_width = 32, block = 64,
      sweeps = [{unroll = 0}], kind = "scan", loops = ["v0: parallel 64", "v1: row 100"], width = 8}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @lanes_along_the_row(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].lanes' is 'v1', but must be one of ['v0']}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.scan"(%a) {kind = "sum", axis = 1} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{index_width = 32, block = 64,
      sweeps = [{unroll = 0}], kind = "staged", loops = ["v0: parallel 64", "v1: row 100"], width = 8, lanes = "v1"}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @narrow_tile(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].width' is 2, but a tile needs at least 4}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.scan"(%a) {kind = "sum", axis = 1} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{index_width = 32, block = 64,
      sweeps = [{unroll = 0}], kind = "staged", loops = ["v0: parallel 64", "v1: row 100"], width = 2, lanes = "v0"}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @row_as_inner_loop(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].inner[0]' is 'v1', but nothing in the nest allows that}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.scan"(%a) {kind = "sum", axis = 1} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{index_width = 32, block = 64,
      sweeps = [{unroll = 0}], kind = "staged", loops = ["v0: parallel 64", "v1: row 100"], width = 8, lanes = "v0", inner = ["v1"]}]}}
    : (!t, !t) -> !t
  return
}
