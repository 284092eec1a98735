// RUN: remelt-opt %s --split-input-file --verify-diagnostics

// Each message of the verifier of `melt.contract`.

func.func @ranks_differ(%a: tensor<4x8xf32>, %b: tensor<8xf32>) {
  // expected-error @+1 {{needs two operands of one rank, at least 2}}
  %0 = "melt.contract"(%a, %b) : (tensor<4x8xf32>, tensor<8xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @types_differ(%a: tensor<4x8xf32>, %b: tensor<8x2xbf16>) {
  // expected-error @+1 {{needs one element type}}
  %0 = "melt.contract"(%a, %b) : (tensor<4x8xf32>, tensor<8x2xbf16>) -> tensor<4x2xf32>
  return
}

// -----

func.func @wide_integers(%a: tensor<4x8xi32>, %b: tensor<8x2xi32>) {
  // expected-error @+1 {{is not defined on i32}}
  %0 = "melt.contract"(%a, %b) : (tensor<4x8xi32>, tensor<8x2xi32>) -> tensor<4x2xi32>
  return
}

// -----

func.func @inner_axes_differ(%a: tensor<4x8xf32>, %b: tensor<7x2xf32>) {
  // expected-error @+1 {{cannot multiply f32[4, 8] by f32[7, 2]}}
  %0 = "melt.contract"(%a, %b) : (tensor<4x8xf32>, tensor<7x2xf32>) -> tensor<4x2xf32>
  return
}

// -----

func.func @batches_differ(%a: tensor<3x4x8xf32>, %b: tensor<1x8x2xf32>) {
  // expected-error @+1 {{cannot multiply f32[3, 4, 8] by f32[1, 8, 2]}}
  %0 = "melt.contract"(%a, %b) : (tensor<3x4x8xf32>, tensor<1x8x2xf32>) -> tensor<3x4x2xf32>
  return
}

// -----

func.func @result_is_transposed(%a: tensor<4x8xf32>, %b: tensor<8x2xf32>) {
  // expected-error @+1 {{needs a row-major result of shape [4, 2]}}
  %0 = "melt.contract"(%a, %b) : (tensor<4x8xf32>, tensor<8x2xf32>) -> tensor<4x2xf32, {strides = [1, 4]}>
  return
}

// -----

func.func @parts_are_dynamic(%a: tensor<?x8xf32, {sizes = ["s0", 8]}>, %b: tensor<8x2xf32>) {
  // expected-error @+1 {{needs a static number of parts}}
  %0 = "melt.contract"(%a, %b) {chain = 16, partial} : (tensor<?x8xf32, {sizes = ["s0", 8]}>, tensor<8x2xf32>) -> tensor<?x?x2xf32, {sizes = ["s0", "s0", 2]}>
  return
}

// -----

func.func @planned_and_rounded(%a: tensor<4x8xbf16>, %b: tensor<8x2xbf16>) {
  // expected-error @+1 {{sums in f32}}
  %0 = "melt.contract"(%a, %b) {chain = 32} : (tensor<4x8xbf16>, tensor<8x2xbf16>) -> tensor<4x2xbf16>
  return
}

// -----

func.func @addend_is_too_long(%a: tensor<4x8xf32>, %b: tensor<8x2xf32>, %c: tensor<4xf32>) {
  // expected-error @+1 {{cannot broadcast its addend to [4, 2]}}
  %0 = "melt.contract"(%a, %b, %c) : (tensor<4x8xf32>, tensor<8x2xf32>, tensor<4xf32>) -> tensor<4x2xf32>
  return
}

// -----

func.func @dot_without_a_chain(%a: tensor<4x8xf32>, %b: tensor<8x2xf32>) {
  // expected-error @+1 {{needs a 'chain' beside 'dot' or 'partial'}}
  %0 = "melt.contract"(%a, %b) {dot} : (tensor<4x8xf32>, tensor<8x2xf32>) -> tensor<4x2xf32>
  return
}

// -----

func.func @planned_and_scaled(%a: tensor<4x8xf32>, %b: tensor<8x2xf32>) {
  // expected-error @+1 {{has a 'chain', and so must be bare}}
  %0 = "melt.contract"(%a, %b) {chain = 16, alpha = 2} : (tensor<4x8xf32>, tensor<8x2xf32>) -> tensor<4x2xf32>
  return
}

// -----

func.func @odd_chain(%a: tensor<4x8xf32>, %b: tensor<8x2xf32>) {
  // expected-error @+1 {{needs a 'chain' that is a multiple of 16}}
  %0 = "melt.contract"(%a, %b) {chain = 24} : (tensor<4x8xf32>, tensor<8x2xf32>) -> tensor<4x2xf32>
  return
}

// -----

!t = tensor<4x4xf32>
func.func @fused_before_it_is_planned(%x: !t) {
  // expected-error @below {{'melt.fusion' op cannot hold a product that has no 'chain'}}
  %0 = "melt.fusion"(%x) ({ ^bb0(%a: !t):
    %r = "melt.contract"(%a, %a) : (!t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) : (!t) -> !t
  return
}
