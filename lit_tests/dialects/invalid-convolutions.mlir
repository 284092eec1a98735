// RUN: remelt-opt %s --split-input-file --verify-diagnostics

// Each message of the verifiers of `melt.convolve` and `melt.correlate`.

func.func @uneven_window(%x: tensor<1x4x4x16xf32>, %w: tensor<1x16x16x3x3xf32>) {
  // expected-error @+1 {{needs 1 to 3 strides, dilations and paddings alike}}
  %y = "melt.convolve"(%x, %w) {strides = [1, 1], dilations = [1, 1], padding = [0], chain = 16}
    : (tensor<1x4x4x16xf32>, tensor<1x16x16x3x3xf32>) -> tensor<1x2x2x16xf32>
  return
}

// -----

func.func @image_of_one_dimension(%x: tensor<1x4x16xf32>, %w: tensor<1x16x16x3x3xf32>) {
  // expected-error @+1 {{needs images of rank 4}}
  %y = "melt.convolve"(%x, %w) {strides = [1, 1], dilations = [1, 1], padding = [0, 0], chain = 16}
    : (tensor<1x4x16xf32>, tensor<1x16x16x3x3xf32>) -> tensor<1x2x2x16xf32>
  return
}

// -----

func.func @filter_without_groups(%x: tensor<1x4x4x16xf32>, %w: tensor<16x16x3x3xf32>) {
  // expected-error @+1 {{needs a static filter of rank 5}}
  %y = "melt.convolve"(%x, %w) {strides = [1, 1], dilations = [1, 1], padding = [0, 0], chain = 16}
    : (tensor<1x4x4x16xf32>, tensor<16x16x3x3xf32>) -> tensor<1x2x2x16xf32>
  return
}

// -----

func.func @integers(%x: tensor<1x4x4x16xi32>, %w: tensor<1x16x16x3x3xi32>) {
  // expected-error @+1 {{is not defined on i32}}
  %y = "melt.convolve"(%x, %w) {strides = [1, 1], dilations = [1, 1], padding = [0, 0], chain = 16}
    : (tensor<1x4x4x16xi32>, tensor<1x16x16x3x3xi32>) -> tensor<1x2x2x16xi32>
  return
}

// -----

func.func @narrow_result(%x: tensor<1x4x4x16xf16>, %w: tensor<1x16x16x3x3xf16>) {
  // expected-error @+1 {{sums in f32}}
  %y = "melt.convolve"(%x, %w) {strides = [1, 1], dilations = [1, 1], padding = [0, 0], chain = 16}
    : (tensor<1x4x4x16xf16>, tensor<1x16x16x3x3xf16>) -> tensor<1x2x2x16xf16>
  return
}

// -----

func.func @planar_result(%x: tensor<1x4x4x16xf32>, %w: tensor<1x16x16x3x3xf32>) {
  // expected-error @+1 {{needs a row-major result}}
  %y = "melt.convolve"(%x, %w) {strides = [1, 1], dilations = [1, 1], padding = [0, 0], chain = 16}
    : (tensor<1x4x4x16xf32>, tensor<1x16x16x3x3xf32>) -> tensor<1x2x2x16xf32, {strides = [64, 2, 1, 4]}>
  return
}

// -----

func.func @other_channels(%x: tensor<1x4x4x8xf32>, %w: tensor<1x16x16x3x3xf32>) {
  // expected-error @+1 {{cannot take f32[1, 4, 4, 8] to f32[1, 2, 2, 16] with a filter of [1, 16, 16, 3, 3]}}
  %y = "melt.convolve"(%x, %w) {strides = [1, 1], dilations = [1, 1], padding = [0, 0], chain = 16}
    : (tensor<1x4x4x8xf32>, tensor<1x16x16x3x3xf32>) -> tensor<1x2x2x16xf32>
  return
}

// -----

func.func @odd_tiles(%x: tensor<1x4x4x16xf32>, %w: tensor<1x16x16x3x3xf32>) {
  // expected-error @+1 {{needs 'winograd' to be 2 or 4}}
  %y = "melt.convolve"(%x, %w) {strides = [1, 1], dilations = [1, 1], padding = [0, 0], chain = 16, winograd = 3}
    : (tensor<1x4x4x16xf32>, tensor<1x16x16x3x3xf32>) -> tensor<1x2x2x16xf32>
  return
}

// -----

func.func @strided_winograd(%x: tensor<1x4x4x16xf32>, %w: tensor<1x16x16x3x3xf32>) {
  // expected-error @+1 {{has 'winograd', and so must be a dense 3x3}}
  %y = "melt.convolve"(%x, %w) {strides = [2, 1], dilations = [1, 1], padding = [0, 0], chain = 16, winograd = 2}
    : (tensor<1x4x4x16xf32>, tensor<1x16x16x3x3xf32>) -> tensor<1x2x2x16xf32>
  return
}

// -----

func.func @odd_chain(%x: tensor<1x4x4x16xf32>, %w: tensor<1x16x16x3x3xf32>) {
  // expected-error @+1 {{needs a 'chain' that is a power of two}}
  %y = "melt.convolve"(%x, %w) {strides = [1, 1], dilations = [1, 1], padding = [0, 0], chain = 12}
    : (tensor<1x4x4x16xf32>, tensor<1x16x16x3x3xf32>) -> tensor<1x2x2x16xf32>
  return
}

// -----

func.func @no_parts(%x: tensor<1x4x4x16xf32>, %w: tensor<1x2x2x16xf32>) {
  // expected-error @+1 {{needs a static number of parts}}
  %y = "melt.correlate"(%x, %w) {strides = [1, 1], dilations = [1, 1], padding = [0, 0], partial}
    : (tensor<1x4x4x16xf32>, tensor<1x2x2x16xf32>) -> tensor<0x1x16x16x3x3xf32>
  return
}

// -----

func.func @other_planes(%x: tensor<1x4x4x16xf32>, %w: tensor<1x16x16x3x3xf32>, %u: tensor<36x16x16xf32>) {
  // expected-error @+1 {{cannot take f32[36, 16, 16] for its transform}}
  %y = "melt.convolve"(%x, %w, %u) {strides = [1, 1], dilations = [1, 1], padding = [0, 0], chain = 16, winograd = 2}
    : (tensor<1x4x4x16xf32>, tensor<1x16x16x3x3xf32>, tensor<36x16x16xf32>) -> tensor<1x2x2x16xf32>
  return
}
