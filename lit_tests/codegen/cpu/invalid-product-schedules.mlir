// RUN: remelt-opt %s --split-input-file --lower-kernels --verify-diagnostics

// Schedules and fusions from which no right code for a product can be built.

!t = tensor<64x64xf32>
func.func @shares(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'shares' is 2, but a product's threads steal instead}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 2, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<2x64x64xf32>
func.func @loops(%x: !t, %y: !t) {
  // expected-error @below {{a product's loops keep their order}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "b0: parallel 2", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
func.func @tile_of_one_side(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].tile' needs one entry for each side: 2, not 1}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
func.func @tile_of_half_vectors(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].tile' is [4, 6], but a vector has}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 6], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
func.func @large_tile(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].tile' is [64, 64], but that is over 64 sums}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [64, 64], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
func.func @depth(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].depth' is 48, but a chain has 32}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 48, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
func.func @columns(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].columns' is 24, but must be a multiple of 16}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 24, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
func.func @rows(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].rows' is 6, but must be a multiple of 4}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 64, rows = 6, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
func.func @packed_rows(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].packed_rows' is 6, but must be a multiple of 4}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 6,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
func.func @one_packing(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].packing' needs one entry for each factor: 2, not 1}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
func.func @inline_outside_a_dot_tile(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].packing[0].placement' is 'inline', but must be one of ['direct', 'rows', 'panels']}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "inline"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
func.func @a_prologue_is_nowhere_in_memory(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].packing[1].placement' is 'direct', but must be one of ['panels', 'transposed', 'inline']}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %n = "melt.elementwise"(%a) {fn = "neg"} : (!t) -> !t
    %r = "melt.contract"(%a, %n) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}, {placement = "direct"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
func.func @prefetch_results(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].prefetch_results[0]' is 'in0', but must be one of ['out0']}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64, prefetch_results = ["in0"],
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
func.func @swapped_dot(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].swapped' is true, but a dot tile has no sides}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32, dot} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64, swapped = true,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
!r = tensor<64x1xf32>
func.func @swapped_reduction(%x: !t, %y: !r) {
  // expected-error @below {{schedule field 'nests[0].swapped' is true, but the epilogue reduces}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %p = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    %r = "melt.reduce"(%p) {kind = "sum", axes = [1]} : (!t) -> !r
    "melt.yield"(%r) : (!r) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: row 64"], width = 8, block = 64, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64, swapped = true,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !r) -> !r
  return
}

// -----

!t = tensor<64x64xf32>
!r = tensor<64x1xf32>
func.func @part_of_a_row(%x: !t, %y: !r) {
  // expected-error @below {{schedule field 'nests[0].columns' is 32, but must be a multiple of 64}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %p = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    %r = "melt.reduce"(%p) {kind = "sum", axes = [1]} : (!t) -> !r
    "melt.yield"(%r) : (!r) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: row 64"], width = 8, block = 64, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 32, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !r) -> !r
  return
}

// -----

!t = tensor<?x?xf32, {sizes = ["s0", "s0"]}>
!r = tensor<?x1xf32, {sizes = ["s0", 1]}>
func.func @row_of_unknown_length(%x: !t, %y: !r) {
  // expected-error @below {{a block must hold a row of unknown length}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %p = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    %r = "melt.reduce"(%p) {kind = "sum", axes = [1]} : (!t) -> !r
    "melt.yield"(%r) : (!r) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel s0", "n: row s0"], width = 8, block = 64, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !r) -> !r
  return
}

// -----

!t = tensor<4096x4096xf32>
func.func @large_blocks(%x: !t, %y: !t) {
  // expected-error @below {{schedule field 'nests[0].columns' is 65536, but the blocks then take}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 4096", "n: parallel 4096"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 4096, columns = 65536, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
func.func @operand_from_the_same_kernel(%x: !t, %y: !t) {
  // expected-error @below {{no schedule accepts this fusion: a product reads each element of its operands many times}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %p = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    %r = "melt.contract"(%p, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
func.func @transposed_sums(%x: !t, %y: !t) {
  // expected-error @below {{no schedule accepts this fusion: the consumer reads the producer's elements in another order}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %p = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    %r = "melt.view"(%p) {map = ["d1", "d0"]} : (!t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "product", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], width = 8, block = 0, sweeps = [{unroll = 1}],
      tile = [4, 16], depth = 64, columns = 64, rows = 64, stolen_rows = 64, packed_rows = 64,
      packing = [{placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<?x?xf32, {sizes = ["n", "n"]}>
func.func @size_named_as_a_loop(%x: !t, %y: !t) {
  // expected-error @below {{the size 'n' has the name of a kernel's loop}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) {chain = 32} : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) : (!t, !t) -> !t
  return
}
