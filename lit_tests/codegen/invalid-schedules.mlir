// RUN: remelt-opt %s --split-input-file --lower-kernels --verify-diagnostics

// What is wrong with a schedule on any target.

!t = tensor<64x100xf32>
func.func @unknown_field(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].widht' is unknown; expected block, index_width, keep, kind, lookups_ahead, loops, margins, outer_blocks, prefetch_level, scanned_columns, scratch, streaming, sweeps, width}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}],
      widht = 4}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @field_of_another_kind(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].rows' is unknown; expected block, index_width, keep, kind, lookups_ahead, loops, margins, outer_blocks, prefetch_level, scanned_columns, scratch, streaming, sweeps, width}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}],
      rows = 4}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @missing_field(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].width' is missing}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], block = 64, sweeps = [{unroll = 1}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @missing_kind(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].kind' is missing}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{index_width = 32,
      loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @no_integer(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].width' is 'wide', but must be a power of two from 1 to 32}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = "wide", block = 64,
      sweeps = [{unroll = 1}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @no_string(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].scratch' is 1, but must be 'stack' or 'heap'}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}],
      scratch = 1}]}}
    : (!t, !t) -> !t
  return
}

// -----

!s = tensor<64x101xf32>
!t = tensor<64x100xf32>
func.func @no_bool(%x: !s, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].by_lines' is 1, but must be true or false}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.view"(%a) {map = ["d0", "d1"]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "pointwise", index_width = 32,
      loops = ["v0: parallel 64", "v1: parallel 100"], width = 1, threads = 64, unroll = 1,
      by_lines = 1}]}}
    : (!s, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @no_list(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].keep' is 'neg', but must be a list}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}],
      keep = "neg"}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @no_dictionary(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].sweeps[0]' is 1, but must be a dictionary}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [1]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @no_size(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].sweeps[0].prefetch[0].ahead' is '1 +', but must be a size}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1,
      prefetch = [{load = "in0", ahead = "1 +"}]}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @unknown_kind(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].kind' is 'wavefront', but must be one of ['pointwise', 'scatter', 'reduction', 'persistent', 'inner-outer', 'scan', 'transpose', 'staged', 'product', 'attention', 'convolution']}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "wavefront",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @other_target(%x: !t, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'parallel_work' is unknown; expected general, nests}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!s = tensor<64x100xf32>
!t = tensor<64x1xf32>
func.func @other_kind_of_nest(%x: !s, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].kind' is 'pointwise', but the nest is of kind 'reduction'}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v0: parallel 64", "v1: row 100"], width = 8, block = 64,
      sweeps = [{unroll = 1}]}]}}
    : (!s, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @too_few_nests(%x: !t, %y: !t, %z: !t) {
  // expected-error @below {{schedule field 'nests' needs one entry for each nest: 2, not 1}}
  %0:2 = "melt.fusion"(%x, %y, %z) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    %q = "melt.elementwise"(%a) {fn = "abs"} : (!t) -> !t
    "melt.yield"(%r, %q) : (!t, !t) -> ()
  }) {nests = [0, 1], schedule = {shares = 1, parallel_work = 0,
      nests = [{kind = "pointwise", index_width = 32, loops = ["v1: parallel 6400"], width = 8,
      block = 64, sweeps = [{unroll = 1}]}]}}
    : (!t, !t, !t) -> (!t, !t)
  return
}

// -----

!t = tensor<64x100xf32>
func.func @other_loops(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].loops' is ['v0: parallel 64'], but the nest has the loops ['v1: parallel 6400']}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v0: parallel 64"], width = 8, block = 64, sweeps = [{unroll = 1}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!s = tensor<64x101xf32>
!t = tensor<64x100xf32>
func.func @moved_vector_loop(%x: !s, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].loops' is ['v1: parallel 100', 'v0: parallel 64'], but only outer parallel loops may change places}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.view"(%a) {map = ["d0", "d1"]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 100", "v0: parallel 64"], width = 8, block = 64,
      sweeps = [{unroll = 1}]}]}}
    : (!s, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @odd_index_width(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].index_width' is 16, but must be a power of two from 32 to 64}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 16, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<3000000000xi8>
func.func @narrow_index(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].index_width' is 32, but indices reach 3000000000}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "pointwise",
      index_width = 32, loops = ["v0: parallel 3000000000"], width = 8, block = 64,
      sweeps = [{unroll = 1}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @nothing_to_transpose(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].kind' is 'transpose', but the nest has no load to transpose}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "transpose",
      index_width = 32, loops = ["v1: parallel 6400"], width = 8, block = 64, sweeps = [{unroll = 1}],
      across = "v0", tiled = ["in0"], rows = 64, square = 8}]}}
    : (!t, !t) -> !t
  return
}

// -----

!s = tensor<96x64xf32>
!t = tensor<64x96xf32>
func.func @other_axis(%x: !s, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].across' is 'v1', but must be one of ['v0']}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.view"(%a) {map = ["d1", "d0"]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "transpose",
      index_width = 32, loops = ["v0: parallel 64", "v1: parallel 96"], width = 8, block = 64,
      sweeps = [{unroll = 1}], across = "v1", tiled = ["in0"], rows = 64, square = 8}]}}
    : (!s, !t) -> !t
  return
}

// -----

!s = tensor<96x64xf32>
!t = tensor<64x96xf32>
func.func @no_tiled_load(%x: !s, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].tiled' is [], but it must name a load}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.view"(%a) {map = ["d1", "d0"]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "transpose",
      index_width = 32, loops = ["v0: parallel 64", "v1: parallel 96"], width = 8, block = 64,
      sweeps = [{unroll = 1}], across = "v0", tiled = [], rows = 64, square = 8}]}}
    : (!s, !t) -> !t
  return
}

// -----

!s = tensor<96x64xf32>
!t = tensor<64x96xf32>
func.func @tiled_twice(%x: !s, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].tiled[1]' is 'in0', but it is named before}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.view"(%a) {map = ["d1", "d0"]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "transpose",
      index_width = 32, loops = ["v0: parallel 64", "v1: parallel 96"], width = 8, block = 64,
      sweeps = [{unroll = 1}], across = "v0", tiled = ["in0", "in0"], rows = 64, square = 8}]}}
    : (!s, !t) -> !t
  return
}

// -----

!t = tensor<64x100000xf32>
!r = tensor<64x1xf32>
func.func @unknown_value(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].keep[0]' is 'exp', but must be one of ['in0', 'reduced', 'sub']}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %s = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!t) -> !r
    %v = "melt.view"(%s) {map = ["d0", 0]} : (!r) -> !t
    %r = "melt.elementwise"(%a, %v) {fn = "sub"} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "persistent",
      index_width = 32, loops = ["v0: parallel 64", "v1: row 100000"], width = 8, block = 64,
      sweeps = [{unroll = 1}, {unroll = 1}], keep = ["exp"]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100000xf32>
!r = tensor<64x1xf32>
func.func @useless_keep(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].keep[0]' is 'sub', but no later sweep would rebuild it}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %s = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!t) -> !r
    %v = "melt.view"(%s) {map = ["d0", 0]} : (!r) -> !t
    %r = "melt.elementwise"(%a, %v) {fn = "sub"} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "persistent",
      index_width = 32, loops = ["v0: parallel 64", "v1: row 100000"], width = 8, block = 64,
      sweeps = [{unroll = 1}, {unroll = 1}], keep = ["sub"]}]}}
    : (!t, !t) -> !t
  return
}
