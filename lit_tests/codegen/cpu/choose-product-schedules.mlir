// RUN: sed 's/{TARGET}/{melt.target = "cpu:znver5", melt.vector_bits = 512}/' %s > %t.mlir
// RUN: remelt-opt %t.mlir --fuse --plan-memory --choose-schedules | sed 's/ : i64//g' | filecheck %s

!m = tensor<2048x2048xf32>
!turned = tensor<2048x2048xf32, {strides = [1, 2048]}>

// The rows are read where they lie, and the result is asked for while its tile is multiplied.
// CHECK-LABEL: func.func @large(
// CHECK: kind = "product", loops = ["m: parallel 2048", "n: parallel 2048"],
// CHECK-SAME: packing = [{{.*}}"direct"}, {{.*}}"panels"}],
// CHECK-SAME: prefetch_results = ["out0"],
// CHECK-SAME: shares = 1}
func.func @large(%x: !m, %w: !m) -> !m attributes {TARGET} {
  %y = "melt.contract"(%x, %w) : (!m, !m) -> !m
  return %y : !m
}

// CHECK-LABEL: func.func @transposed(
// CHECK: packing = [{{.*}}"panels"}, {{.*}}"transposed"}],
func.func @transposed(%x: !turned, %w: !turned) -> !m attributes {TARGET} {
  %y = "melt.contract"(%x, %w) : (!turned, !turned) -> !m
  return %y : !m
}

// The few rows are packed, and the weights are read where they lie.
// CHECK-LABEL: func.func @few_rows(
// CHECK: packing = [{{.*}}"transposed"}, {{.*}}"direct"}],
// CHECK-SAME: swapped = true, {{.*}} tile = [{{[0-9]+}}, 32]
func.func @few_rows(%x: tensor<32x2048xf32>, %w: !turned) -> tensor<32x2048xf32> attributes {TARGET} {
  %y = "melt.contract"(%x, %w) : (tensor<32x2048xf32>, !turned) -> tensor<32x2048xf32>
  return %y : tensor<32x2048xf32>
}

!bytes = tensor<2048x2048xi8>

// Weights that are used once are widened in registers.
// CHECK-LABEL: func.func @one_row(
// CHECK: packing = [{{.*}}"direct"}, {{.*}}"inline"}],
// CHECK-SAME: tile = [1, {{[0-9]+}}]
func.func @one_row(%x: tensor<1x2048xf32>, %bytes: !bytes) -> tensor<1x2048xf32> attributes {TARGET} {
  %wide = "melt.cast"(%bytes) : (!bytes) -> !m
  %w = "melt.view"(%wide) {map = ["d1", "d0"]} : (!m) -> !m
  %y = "melt.contract"(%x, %w) : (tensor<1x2048xf32>, !m) -> tensor<1x2048xf32>
  return %y : tensor<1x2048xf32>
}

!small = tensor<4096x16x16xf32>

// CHECK-LABEL: func.func @small_matrices(
// CHECK: loops = ["b0: parallel 4096", "m: parallel 16", "n: parallel 16"],
// CHECK-SAME: packing = [{{.*}}"direct"}, {{.*}}"direct"}],
func.func @small_matrices(%x: !small, %w: !small) -> !small attributes {TARGET} {
  %y = "melt.contract"(%x, %w) : (!small, !small) -> !small
  return %y : !small
}
