// RUN: remelt-opt %s --assign-layouts --split-input-file --verify-diagnostics | filecheck %s

!columns = tensor<4x8xf32, {strides = [1, 4]}>
!rows = tensor<4x8xf32>
!expanded = tensor<4x8xf32, {strides = [0, 1]}>

// CHECK-LABEL: func.func @a_value_follows_its_largest_operand
// CHECK: %[[SUM:.*]] = "melt.elementwise"{{.*}} -> tensor<4x8xf32, {strides = [1, 4]}>
// CHECK: "melt.reduce"(%[[SUM]]) {{.*}}order = [1, 0]
// CHECK: "melt.place"(%[[SUM]]) {{.*}} -> tensor<4x8xf32>
func.func @a_value_follows_its_largest_operand(%bias: !expanded, %x: !columns) -> (tensor<1x8xf32>, !rows) {
  %y = "melt.elementwise"(%bias, %x) {fn = "add"} : (!expanded, !columns) -> !rows
  %sum = "melt.reduce"(%y) {kind = "sum", axes = [0]} : (!rows) -> tensor<1x8xf32>
  %out = "melt.place"(%y) {owner = 0} : (!rows) -> !rows
  return %sum, %out : tensor<1x8xf32>, !rows
}

// -----

!image = tensor<2x4x5x5xf32>
!weight = tensor<4x4x1x1xf32>

// CHECK-LABEL: func.func @convolutions_run_channels_last
// CHECK: "melt.call"{{.*}} : (tensor<2x4x5x5xf32, {strides = [100, 1, 20, 4]}>, {{.*}}) -> tensor<2x4x5x5xf32, {strides = [100, 1, 20, 4]}>
// CHECK: return %{{.*}} : tensor<2x4x5x5xf32>
func.func @convolutions_run_channels_last(%x: !image, %w: !weight) -> !image {
  %y = "melt.call"(%x, %w) {target = "aten.convolution.default", args = [{torch.operand = 0}, {torch.operand = 1}, unit, [1, 1], [0, 0], [1, 1], false, [0, 0], 1]} : (!image, !weight) -> !image
  %out = "melt.place"(%y) {owner = 0} : (!image) -> !image
  return %out : !image
}

// CHECK-LABEL: func.func @stride_order_ranks_axes_from_the_fastest
// CHECK: return %{{.*}} : tensor<2x4x5x5xf32, {strides = [100, 1, 20, 4]}>
func.func @stride_order_ranks_axes_from_the_fastest(%x: !image) -> (!image {melt.stride_order = [3, 0, 2, 1]}) {
  %y = "melt.elementwise"(%x) {fn = "exp"} : (!image) -> !image
  return %y : !image
}

// -----

// expected-error @+1 {{stride_order [1, 1] of result 0 is not a permutation of its 2 axes}}
func.func @not_a_permutation(%x: tensor<4x8xf32>) -> (tensor<4x8xf32> {melt.stride_order = [1, 1]}) {
  return %x : tensor<4x8xf32>
}

// -----

!image = tensor<2x4x5x5xf32>
!weight = tensor<4x4x3x3xf32>

// CHECK-LABEL: func.func @with_avx2_a_weight_gradient_is_planar
// CHECK: "melt.call"{{.*}}[true, false, false]]{{.*}} -> tensor<2x4x5x5xf32, {strides = [100, 1, 20, 4]}>
// CHECK: "melt.call"{{.*}}[false, true, false]]{{.*}} : (tensor<2x4x5x5xf32>, tensor<2x4x5x5xf32>, tensor<4x4x3x3xf32>) -> tensor<4x4x3x3xf32>
func.func @with_avx2_a_weight_gradient_is_planar(%g: !image, %x: !image, %w: !weight) -> (!image, !weight) attributes {melt.target = "cpu:x86-64-v3", melt.vector_bits = 256} {
  %r:2 = "melt.call"(%g, %x, %w) {target = "aten.convolution_backward.default", results = [0, 1], args = [{torch.operand = 0}, {torch.operand = 1}, {torch.operand = 2}, [0], [1, 1], [1, 1], [1, 1], false, [0, 0], 1, [true, true, false]]} : (!image, !image, !weight) -> (!image, !weight)
  return %r#0, %r#1 : !image, !weight
}
