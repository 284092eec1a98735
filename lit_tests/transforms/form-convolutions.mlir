// RUN: remelt-opt %s --form-convolutions | filecheck %s
// RUN: remelt-opt %s --form-convolutions=library=true | filecheck %s --check-prefix=LIBRARY

!image = tensor<8x64x28x28xf32>
!weight = tensor<64x64x3x3xf32>

// CHECK-LABEL: func.func @forward
// CHECK: %[[SUMS:.*]] = "melt.convolve"{{.*}}winograd = 4{{.*}} : (tensor<8x28x28x64xf32>, tensor<1x64x64x3x3xf32>) -> tensor<8x28x28x64xf32>
// CHECK: %[[TURNED:.*]] = "melt.view"(%[[SUMS]])
// CHECK: "melt.elementwise"(%[[TURNED]], {{.*}}fn = "add"
// LIBRARY-LABEL: func.func @forward
// LIBRARY: "melt.call"{{.*}}reason = "it was asked for"
func.func @forward(%x: !image, %w: !weight, %b: tensor<64xf32>) -> !image attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  %y = "melt.call"(%x, %w, %b) {target = "aten.convolution.default", args = [{torch.operand = 0}, {torch.operand = 1}, {torch.operand = 2}, [1, 1], [1, 1], [1, 1], false, [0, 0], 1]} : (!image, !weight, tensor<64xf32>) -> !image
  return %y : !image
}

// CHECK-LABEL: func.func @backward
// CHECK: "melt.convolve"{{.*}}strides = [2, 2], transposed}
// CHECK: %[[PARTS:.*]] = "melt.correlate"{{.*}}partial{{.*}} -> tensor<{{[0-9]+}}x1x64x64x3x3xf32>
// CHECK: "melt.reduce"(%[[PARTS]]) {axes = [0]
// CHECK: "melt.reduce"(%arg0) {axes = [0, 2, 3]
func.func @backward(%g: !image, %x: tensor<8x64x56x56xf32>, %w: !weight) -> (tensor<8x64x56x56xf32>, !weight, tensor<64xf32>) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  %r:3 = "melt.call"(%g, %x, %w) {target = "aten.convolution_backward.default", args = [{torch.operand = 0}, {torch.operand = 1}, {torch.operand = 2}, [64], [2, 2], [1, 1], [1, 1], false, [0, 0], 1, [true, true, true]]} : (!image, tensor<8x64x56x56xf32>, !weight) -> (tensor<8x64x56x56xf32>, !weight, tensor<64xf32>)
  return %r#0, %r#1, %r#2 : tensor<8x64x56x56xf32>, !weight, tensor<64xf32>
}

// CHECK-LABEL: func.func @the_stride_of_one_tap_is_a_slice
// CHECK: "melt.convolve"{{.*}}strides = [1, 1]} : (tensor<8x14x14x64xf32>,
func.func @the_stride_of_one_tap_is_a_slice(%x: !image, %w: tensor<64x64x1x1xf32>) -> tensor<8x64x14x14xf32> attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  %y = "melt.call"(%x, %w) {target = "aten.convolution.default", args = [{torch.operand = 0}, {torch.operand = 1}, unit, [2], [0], [1], false, [0], 1]} : (!image, tensor<64x64x1x1xf32>) -> tensor<8x64x14x14xf32>
  return %y : tensor<8x64x14x14xf32>
}

// CHECK-LABEL: func.func @on_a_gpu
// CHECK: "melt.call"{{.*}}reason = "a GPU's library is faster"
func.func @on_a_gpu(%x: !image, %w: !weight) -> !image attributes {melt.target = "cuda:sm_90"} {
  %y = "melt.call"(%x, %w) {target = "aten.convolution.default", args = [{torch.operand = 0}, {torch.operand = 1}, unit, [1, 1], [1, 1], [1, 1], false, [0, 0], 1]} : (!image, !weight) -> !image
  return %y : !image
}
