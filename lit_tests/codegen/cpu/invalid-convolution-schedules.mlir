// RUN: remelt-opt %s --split-input-file --lower-kernels --verify-diagnostics

// Schedules from which no right code for a convolution can be built.

!x = tensor<1x8x8x32xf32>
!w = tensor<1x32x32x3x3xf32>
func.func @wide_epilogue(%x: !x, %w: !w, %y: !x) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{the epilogue may take at most 16 columns at a time}}
  %0 = "melt.fusion"(%x, %w, %y) ({ ^bb0(%a: !x, %b: !w):
    %r = "melt.convolve"(%a, %b) {strides = [1, 1], dilations = [1, 1], padding = [1, 1], chain = 16} : (!x, !w) -> !x
    "melt.yield"(%r) : (!x) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "convolution", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 32"], width = 32, block = 0, sweeps = [{unroll = 1}], tile = [4, 16], box = [1, 4, 4],
      depth = 32, columns = 32, loading = [{along = "channel"}, {along = "tap"}]}]}}
    : (!x, !w, !x) -> !x
  return
}

// -----

!x = tensor<1x8x8x32xf32>
!w = tensor<1x32x32x3x3xf32>
func.func @box_without_batch(%x: !x, %w: !w, %y: !x) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{'nests[0].box' needs one entry for each axis: 3, not 2}}
  %0 = "melt.fusion"(%x, %w, %y) ({ ^bb0(%a: !x, %b: !w):
    %r = "melt.convolve"(%a, %b) {strides = [1, 1], dilations = [1, 1], padding = [1, 1], chain = 16} : (!x, !w) -> !x
    "melt.yield"(%r) : (!x) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "convolution", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 32"], width = 8, block = 0, sweeps = [{unroll = 1}], tile = [4, 16], box = [4, 4],
      depth = 32, columns = 32, loading = [{along = "channel"}, {along = "tap"}]}]}}
    : (!x, !w, !x) -> !x
  return
}

// -----

!x = tensor<1x8x8x32xf32>
!w = tensor<1x32x32x3x3xf32>
func.func @along_an_outer_axis(%x: !x, %w: !w, %y: !x) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{'nests[0].loading[0].along' is 'height', but must be one of ['channel', 'width']}}
  %0 = "melt.fusion"(%x, %w, %y) ({ ^bb0(%a: !x, %b: !w):
    %r = "melt.convolve"(%a, %b) {strides = [1, 1], dilations = [1, 1], padding = [1, 1], chain = 16} : (!x, !w) -> !x
    "melt.yield"(%r) : (!x) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "convolution", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 32"], width = 8, block = 0, sweeps = [{unroll = 1}], tile = [4, 16], box = [1, 4, 4],
      depth = 32, columns = 32, loading = [{along = "height"}, {along = "tap"}]}]}}
    : (!x, !w, !x) -> !x
  return
}

// -----

!x = tensor<1x8x8x32xf32>
!w = tensor<1x32x32x3x3xf32>
func.func @part_of_a_tile(%x: !x, %w: !w, %y: !x) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{must hold whole tiles of 4}}
  %0 = "melt.fusion"(%x, %w, %y) ({ ^bb0(%a: !x, %b: !w):
    %r = "melt.convolve"(%a, %b) {strides = [1, 1], dilations = [1, 1], padding = [1, 1], chain = 16, winograd = 4} : (!x, !w) -> !x
    "melt.yield"(%r) : (!x) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "convolution", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 32"], width = 8, block = 0, sweeps = [{unroll = 1}], tile = [4, 16], box = [1, 4, 6],
      depth = 32, columns = 32, loading = [{along = "channel"}, {along = "tap"}]}]}}
    : (!x, !w, !x) -> !x
  return
}

// -----

!x = tensor<1x8x8x32xf32>
!w = tensor<1x32x32x3x3xf32>
func.func @planar_from_channels(%x: !x, %w: !w, %y: !x) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{the patch's vectors must lie along its channels}}
  %0 = "melt.fusion"(%x, %w, %y) ({ ^bb0(%a: !x, %b: !w):
    %r = "melt.convolve"(%a, %b) {strides = [1, 1], dilations = [1, 1], padding = [1, 1], chain = 16} : (!x, !w) -> !x
    "melt.yield"(%r) : (!x) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "convolution", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 32"], width = 8, block = 0, sweeps = [{unroll = 1}], tile = [4, 16], box = [1, 4, 4],
      depth = 32, columns = 32, loading = [{along = "channel"}, {along = "tap"}], planar = true}]}}
    : (!x, !w, !x) -> !x
  return
}

// -----

!x = tensor<1x8x8x32xf32>
!w = tensor<1x32x32x3x3xf32>
func.func @odd_depth(%x: !x, %w: !w, %y: !x) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{must be all 32 channels, or fewer that are a multiple of 16}}
  %0 = "melt.fusion"(%x, %w, %y) ({ ^bb0(%a: !x, %b: !w):
    %r = "melt.convolve"(%a, %b) {strides = [1, 1], dilations = [1, 1], padding = [1, 1], chain = 16} : (!x, !w) -> !x
    "melt.yield"(%r) : (!x) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "convolution", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 32"], width = 8, block = 0, sweeps = [{unroll = 1}], tile = [4, 16], box = [1, 4, 4],
      depth = 24, columns = 32, loading = [{along = "channel"}, {along = "tap"}]}]}}
    : (!x, !w, !x) -> !x
  return
}

// -----

!x = tensor<1x8x8x32xf32>
!w = tensor<1x32x32x3x3xf32>
func.func @part_of_a_vector(%x: !x, %w: !w, %y: !x) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{a vector has 8 columns}}
  %0 = "melt.fusion"(%x, %w, %y) ({ ^bb0(%a: !x, %b: !w):
    %r = "melt.convolve"(%a, %b) {strides = [1, 1], dilations = [1, 1], padding = [1, 1], chain = 16} : (!x, !w) -> !x
    "melt.yield"(%r) : (!x) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "convolution", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 32"], width = 8, block = 0, sweeps = [{unroll = 1}], tile = [4, 12], box = [1, 4, 4],
      depth = 32, columns = 32, loading = [{along = "channel"}, {along = "tap"}]}]}}
    : (!x, !w, !x) -> !x
  return
}

// -----

!x = tensor<1x8x8x32xf32>
!w = tensor<1x32x32x3x3xf32>
func.func @tall_tile(%x: !x, %w: !w, %y: !x) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{that is over 16 rows or 64 sums}}
  %0 = "melt.fusion"(%x, %w, %y) ({ ^bb0(%a: !x, %b: !w):
    %r = "melt.convolve"(%a, %b) {strides = [1, 1], dilations = [1, 1], padding = [1, 1], chain = 16} : (!x, !w) -> !x
    "melt.yield"(%r) : (!x) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "convolution", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 32"], width = 8, block = 0, sweeps = [{unroll = 1}], tile = [17, 8], box = [1, 4, 4],
      depth = 32, columns = 32, loading = [{along = "channel"}, {along = "tap"}]}]}}
    : (!x, !w, !x) -> !x
  return
}

// -----

!x = tensor<1x8x8x32xf32>
!w = tensor<32x1x1x3x3xf32>
func.func @wide_depthwise_tile(%x: !x, %w: !w, %y: !x) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{a depthwise tile is one vector wide}}
  %0 = "melt.fusion"(%x, %w, %y) ({ ^bb0(%a: !x, %b: !w):
    %r = "melt.convolve"(%a, %b) {strides = [1, 1], dilations = [1, 1], padding = [1, 1], chain = 16} : (!x, !w) -> !x
    "melt.yield"(%r) : (!x) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "convolution", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 32"], width = 8, block = 0, sweeps = [{unroll = 1}], tile = [4, 16], box = [1, 4, 4],
      depth = 1, columns = 32, loading = [{along = "column"}, {along = "tap"}]}]}}
    : (!x, !w, !x) -> !x
  return
}

// -----

!x = tensor<1x8x8x32xf32>
!w = tensor<1x32x32x3x3xf32>
func.func @part_of_a_tiles_columns(%x: !x, %w: !w, %y: !x) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{'nests[0].columns' is 24, but must be a multiple of 16}}
  %0 = "melt.fusion"(%x, %w, %y) ({ ^bb0(%a: !x, %b: !w):
    %r = "melt.convolve"(%a, %b) {strides = [1, 1], dilations = [1, 1], padding = [1, 1], chain = 16} : (!x, !w) -> !x
    "melt.yield"(%r) : (!x) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "convolution", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 32"], width = 8, block = 0, sweeps = [{unroll = 1}], tile = [4, 16], box = [1, 4, 4],
      depth = 32, columns = 24, loading = [{along = "channel"}, {along = "tap"}]}]}}
    : (!x, !w, !x) -> !x
  return
}

// -----

!x = tensor<1x8x8x32xf32>
!w = tensor<1x32x32x3x3xf32>
func.func @huge_box(%x: !x, %w: !w, %y: !x) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{the blocks then take}}
  %0 = "melt.fusion"(%x, %w, %y) ({ ^bb0(%a: !x, %b: !w):
    %r = "melt.convolve"(%a, %b) {strides = [1, 1], dilations = [1, 1], padding = [1, 1], chain = 16} : (!x, !w) -> !x
    "melt.yield"(%r) : (!x) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "convolution", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 32"], width = 8, block = 0, sweeps = [{unroll = 1}], tile = [4, 16], box = [64, 512, 512],
      depth = 32, columns = 32, loading = [{along = "channel"}, {along = "tap"}]}]}}
    : (!x, !w, !x) -> !x
  return
}
