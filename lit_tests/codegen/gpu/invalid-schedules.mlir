// RUN: remelt-opt %s --split-input-file --lower-kernels --verify-diagnostics

// Schedules from which no right code for a GPU can be built.

!t = tensor<64x100xf32>
func.func @threads(%x: !t, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].threads' is 16, but must be a power of two from 32 to 1024}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "pointwise", index_width = 32,
      loops = ["v1: parallel 6400"], width = 1, threads = 16, unroll = 1}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @unequal_threads(%x: !t, %y: !t, %z: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[1].threads' is 32, but the first has 64}}
  %0:2 = "melt.fusion"(%x, %y, %z) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    %q = "melt.elementwise"(%a) {fn = "abs"} : (!t) -> !t
    "melt.yield"(%r, %q) : (!t, !t) -> ()
  }) {nests = [0, 1], schedule = {nests = [{kind = "pointwise", index_width = 32,
      loops = ["v1: parallel 6400"], width = 1, threads = 64, unroll = 1}, {kind = "pointwise",
      index_width = 32, loops = ["v1: parallel 6400"], width = 1, threads = 32, unroll = 1}]}}
    : (!t, !t, !t) -> (!t, !t)
  return
}

// -----

!s = tensor<64x101xf32>
!t = tensor<64x100xf32>
func.func @unaligned_vectors(%x: !s, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].width' is 4, but the nest's accesses allow 1}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.view"(%a) {map = ["d0", "d1"]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "pointwise", index_width = 32,
      loops = ["v0: parallel 64", "v1: parallel 100"], width = 4, threads = 64, unroll = 1}]}}
    : (!s, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @unroll(%x: !t, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].unroll' is 0, but must be an integer from 1 to 32}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "pointwise", index_width = 32,
      loops = ["v1: parallel 6400"], width = 1, threads = 64, unroll = 0}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @no_general_variant(%x: !t, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'general' is missing, but 'nests[0].width' assumes something of the launch}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "pointwise", index_width = 32,
      loops = ["v1: parallel 6400"], width = 4, threads = 64, unroll = 1}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @general_variant_assumes(%x: !t, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'general[0].width' assumes something of the launch, which it must not}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "pointwise", index_width = 32,
      loops = ["v1: parallel 6400"], width = 1, threads = 64, unroll = 1}],
      general = [{kind = "pointwise", index_width = 32, loops = ["v1: parallel 6400"], width = 4,
      threads = 64, unroll = 1}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<300000000000xi8>
func.func @grid(%x: !t, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests' needs 4687500000 blocks, which is more than a grid may have}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "pointwise", index_width = 64,
      loops = ["v0: parallel 300000000000"], width = 1, threads = 64, unroll = 1}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100xf32>
func.func @one_line(%x: !t, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].by_lines' is true, but there is only one line}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "pointwise", index_width = 32,
      loops = ["v1: parallel 6400"], width = 1, threads = 64, unroll = 1, by_lines = true}]}}
    : (!t, !t) -> !t
  return
}

// -----

!s = tensor<64x101xf32>
!t = tensor<64x100xf32>
func.func @skew_across_lines(%x: !s, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].skew' is true, but that needs 'by_lines'}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.view"(%a) {map = ["d0", "d1"]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "pointwise", index_width = 32,
      loops = ["v0: parallel 64", "v1: parallel 100"], width = 1, threads = 64, unroll = 1,
      skew = true}]}}
    : (!s, !t) -> !t
  return
}

// -----

!t = tensor<64x100000xf32>
!r = tensor<64x1xf32>
func.func @needless_skew(%x: !t, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].skew' is true, but no plain row of the nest starts within a sector}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %s = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!t) -> !r
    %v = "melt.view"(%s) {map = ["d0", 0]} : (!r) -> !t
    %r = "melt.elementwise"(%a, %v) {fn = "sub"} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "persistent", index_width = 32,
      loops = ["v0: parallel 64", "v1: row 100000"], width = 1, threads = 64, team = 64, unroll = 1,
      skew = true}]}}
    : (!t, !t) -> !t
  return
}

// -----

!s = tensor<64x100xf32>
!t = tensor<2x1x100xf32>
func.func @skew_down_columns(%x: !s, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].skew' is true, but a team cannot start before its row}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.reduce"(%a) {kind = "sum", axes = [0], partial} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "reduction", index_width = 32,
      loops = ["v0: split 64", "v1: parallel 100"], width = 1, threads = 64, team = 64, unroll = 1,
      skew = true}]}}
    : (!s, !t) -> !t
  return
}

// -----

!s = tensor<96x64xf32>
!t = tensor<64x96xf32>
func.func @tile(%x: !s, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].tile' is 4, but must be a power of two from 8 to 128}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.view"(%a) {map = ["d1", "d0"]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "transpose", index_width = 32,
      loops = ["v0: parallel 64", "v1: parallel 96"], width = 1, threads = 64, across = "v0",
      tiled = ["in0"], tile = 4}]}}
    : (!s, !t) -> !t
  return
}

// -----

!s = tensor<96x64xf32>
!t = tensor<64x96xf32>
func.func @threads_of_a_tile(%x: !s, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].threads' is 128, but a tile of 64 vectors takes from 8 to 64 threads}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.view"(%a) {map = ["d1", "d0"]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "transpose", index_width = 32,
      loops = ["v0: parallel 64", "v1: parallel 96"], width = 1, threads = 128, across = "v0",
      tiled = ["in0"], tile = 8}]}}
    : (!s, !t) -> !t
  return
}

// -----

!s = tensor<64x100xf32>
!t = tensor<64x1xf32>
func.func @team(%x: !s, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].team' is 128, but a block has 64 threads}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "reduction", index_width = 32,
      loops = ["v0: parallel 64", "v1: row 100"], width = 1, threads = 64, team = 128, unroll = 1}]}}
    : (!s, !t) -> !t
  return
}

// -----

!s = tensor<64x64xi1>
!t = tensor<512xui8>
!r = tensor<64x1xi1>
!flat = tensor<4096xi1>
func.func @team_of_a_mask(%x: !s, %y: !t, %z: !r) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].team' is 4, but neighbouring threads must fill a byte of a mask}}
  %0:2 = "melt.fusion"(%x, %y, %z) ({ ^bb0(%a: !s):
    %f = "melt.reshape"(%a) : (!s) -> !flat
    %r = "melt.pack_bits"(%f) : (!flat) -> !t
    %q = "melt.reduce"(%a) {kind = "max", axes = [1]} : (!s) -> !r
    "melt.yield"(%r, %q) : (!t, !r) -> ()
  }) {schedule = {nests = [{kind = "reduction", index_width = 32,
      loops = ["v0: parallel 64", "v1: row 64"], width = 1, threads = 64, team = 4, unroll = 1}]}}
    : (!s, !t, !r) -> (!t, !r)
  return
}

// -----

!s = tensor<64x100xf32>
!t = tensor<2x1x100xf32>
func.func @resident_part(%x: !s, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].resident' is true, but the nest has no whole rows}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.reduce"(%a) {kind = "sum", axes = [0], partial} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "reduction", index_width = 32,
      loops = ["v0: split 64", "v1: parallel 100"], width = 1, threads = 64, team = 64, unroll = 1,
      resident = true}]}}
    : (!s, !t) -> !t
  return
}

// -----

!s = tensor<64x100xf32>
!t = tensor<64x1xf32>
func.func @long_row(%x: !s, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].resident' is true, but a team holds 64 of the row's 100 vectors}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "reduction", index_width = 32,
      loops = ["v0: parallel 64", "v1: row 100"], width = 1, threads = 64, team = 64, unroll = 1,
      resident = true}]}}
    : (!s, !t) -> !t
  return
}

// -----

!s = tensor<64x100xf32>
!t = tensor<64x1xf32>
!p = tensor<2x1x100xf32>
func.func @teams_share_columns(%x: !s, %y: !t, %z: !p) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].team' is 32, but columns in memory need one team in a block}}
  %0:2 = "melt.fusion"(%x, %y, %z) ({ ^bb0(%a: !s):
    %r = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!s) -> !t
    %q = "melt.reduce"(%a) {kind = "sum", axes = [0], partial} : (!s) -> !p
    "melt.yield"(%r, %q) : (!t, !p) -> ()
  }) {schedule = {nests = [{kind = "inner-outer", index_width = 32,
      loops = ["v0: split 64", "v1: row 100"], width = 1, threads = 64, team = 32, unroll = 1}]}}
    : (!s, !t, !p) -> (!t, !p)
  return
}

// -----

!s = tensor<64x100xf32>
!t = tensor<64x1xf32>
func.func @merged_bytes(%x: !s, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].merged_bytes' is 64, but the nest has no resident columns}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !s):
    %r = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!s) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "reduction", index_width = 32,
      loops = ["v0: parallel 64", "v1: row 100"], width = 1, threads = 64, team = 64, unroll = 1,
      merged_bytes = 64}]}}
    : (!s, !t) -> !t
  return
}

// -----

!t = tensor<64x100000xf32>
!r = tensor<64x1xf32>
func.func @teams_share_kept_values(%x: !t, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests[0].keep' is ['in0'], but that needs one team in a block, which loops along plain rows}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %s = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!t) -> !r
    %v = "melt.view"(%s) {map = ["d0", 0]} : (!r) -> !t
    %r = "melt.elementwise"(%a, %v) {fn = "sub"} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "persistent", index_width = 32,
      loops = ["v0: parallel 64", "v1: row 100000"], width = 1, threads = 64, team = 32, unroll = 1,
      keep = ["in0"]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x100000xf32>
!r = tensor<64x1xf32>
func.func @shared_memory(%x: !t, %y: !t) attributes {melt.target = "cuda:sm_90"} {
  // expected-error @below {{schedule field 'nests' needs 400016 bytes of shared memory, but a block may have 232448}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %s = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!t) -> !r
    %v = "melt.view"(%s) {map = ["d0", 0]} : (!r) -> !t
    %r = "melt.elementwise"(%a, %v) {fn = "sub"} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {nests = [{kind = "persistent", index_width = 32,
      loops = ["v0: parallel 64", "v1: row 100000"], width = 1, threads = 64, team = 64, unroll = 1,
      keep = ["in0"]}], general = [{kind = "persistent", index_width = 32, loops = ["v0: parallel 64",
      "v1: row 100000"], width = 1, threads = 64, team = 64, unroll = 1}]}}
    : (!t, !t) -> !t
  return
}
