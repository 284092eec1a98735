// RUN: remelt-opt %s --fuse | filecheck %s

!m = tensor<512x512xf32>
!row = tensor<512x1xf32>
!column = tensor<1x512xf32>

// CHECK-LABEL: func.func @reduce_and_use
// CHECK-NEXT: %[[Y:.*]] = "melt.fusion"(%arg0)
// CHECK-NOT: melt.fusion
// CHECK: return %[[Y]]
func.func @reduce_and_use(%x: !m) -> !m {
  %e = "melt.elementwise"(%x) {fn = "exp"} : (!m) -> !m
  %s = "melt.reduce"(%e) {kind = "sum", axes = [1]} : (!m) -> !row
  %b = "melt.view"(%s) {map = ["d0", 0]} : (!row) -> !m
  %y = "melt.elementwise"(%e, %b) {fn = "div"} : (!m, !m) -> !m
  return %y : !m
}

// CHECK-LABEL: func.func @siblings_merge_through_a_reshape
// CHECK-NEXT: %[[R:.*]]:2 = "melt.fusion"(%arg0)
// CHECK-NOT: melt.fusion
// CHECK: return %[[R]]#0, %[[R]]#1
func.func @siblings_merge_through_a_reshape(%x: !m) -> (!row, tensor<8x64x1xf32>) {
  %s = "melt.reduce"(%x) {kind = "sum", axes = [1]} : (!m) -> !row
  %r = "melt.reshape"(%x) : (!m) -> tensor<8x64x512xf32>
  %p = "melt.reduce"(%r) {kind = "max", axes = [2]} : (tensor<8x64x512xf32>) -> tensor<8x64x1xf32>
  return %s, %p : !row, tensor<8x64x1xf32>
}

// CHECK-LABEL: func.func @rows_and_columns_share_a_sweep
// CHECK-NEXT: :2 = "melt.fusion"(%arg0)
func.func @rows_and_columns_share_a_sweep(%x: !m) -> (!row, tensor<8x1x512xf32>) {
  %s = "melt.reduce"(%x) {kind = "sum", axes = [1]} : (!m) -> !row
  %p = "melt.reduce"(%x) {kind = "sum", axes = [0], partial} : (!m) -> tensor<8x1x512xf32>
  return %s, %p : !row, tensor<8x1x512xf32>
}

// CHECK-LABEL: func.func @a_transposed_read_ends_the_kernel
// CHECK: %[[S:.*]] = "melt.fusion"(%arg0)
// CHECK: "melt.fusion"(%arg0, %[[S]])
// CHECK: refusals = ["the consumer reads the producer's elements in another order"]
func.func @a_transposed_read_ends_the_kernel(%x: !m) -> !m {
  %s = "melt.reduce"(%x) {kind = "sum", axes = [1]} : (!m) -> !row
  %b = "melt.view"(%s) {map = ["d1", 0]} : (!row) -> !m
  %y = "melt.elementwise"(%x, %b) {fn = "div"} : (!m, !m) -> !m
  return %y : !m
}

// CHECK-LABEL: func.func @kernels_stay_acyclic
// CHECK: "melt.fusion"
// CHECK: "melt.call"
// CHECK: "melt.fusion"
// CHECK: refusals = ["other work must run between them"]
func.func @kernels_stay_acyclic(%x: !m) -> !m {
  %a = "melt.elementwise"(%x) {fn = "exp"} : (!m) -> !m
  %b = "melt.call"(%a) {target = "my.op.default", args = [{torch.operand = 0}]} : (!m) -> !m
  %y = "melt.elementwise"(%a, %b) {fn = "add"} : (!m, !m) -> !m
  return %y : !m
}

// CHECK-LABEL: func.func @small_independent_kernels_share_a_launch
// CHECK-NEXT: :2 = "melt.fusion"(%arg0, %arg1)
// CHECK: nests = [0, 1]
func.func @small_independent_kernels_share_a_launch(%a: tensor<7xf32>, %b: tensor<30xf32>) -> (tensor<7xf32>, tensor<30xf32>) {
  %x = "melt.elementwise"(%a) {fn = "exp"} : (tensor<7xf32>) -> tensor<7xf32>
  %y = "melt.elementwise"(%b) {fn = "sin"} : (tensor<30xf32>) -> tensor<30xf32>
  return %x, %y : tensor<7xf32>, tensor<30xf32>
}

// CHECK-LABEL: func.func @indexing_padding_and_random_numbers_fuse
// CHECK-NEXT: %[[Y:.*]] = "melt.fusion"(%arg0, %arg1, %arg2)
// CHECK-NOT: melt.fusion
// CHECK: return %[[Y]]
func.func @indexing_padding_and_random_numbers_fuse(%table: tensor<99x250xf32>, %ids: tensor<512xi64>, %seed: tensor<i64>) -> !m {
  %i = "melt.view"(%ids) {map = ["d0"]} : (tensor<512xi64>) -> tensor<512x250xi64>
  %g = "melt.gather"(%table, %i) {map = ["i0", "d1"]} : (tensor<99x250xf32>, tensor<512x250xi64>) -> tensor<512x250xf32>
  %p = "melt.pad"(%g) {map = ["d0", "d1 - 3"], value = 0.0} : (tensor<512x250xf32>) -> tensor<512x256xf32>
  %c = "melt.concat"(%p, %p) {axis = 1} : (tensor<512x256xf32>, tensor<512x256xf32>) -> !m
  %r = "melt.random"(%seed) {stream = 0} : (tensor<i64>) -> !m
  %y = "melt.elementwise"(%c, %r) {fn = "mul"} : (!m, !m) -> !m
  return %y : !m
}

// CHECK-LABEL: func.func @a_view_for_a_call_is_no_copy
// CHECK-NEXT: "melt.alias"(%arg0) {offset = 512 : i64}
// CHECK-NEXT: "melt.call"
func.func @a_view_for_a_call_is_no_copy(%x: !m) -> !column {
  %v = "melt.view"(%x) {map = [1, "d1"]} : (!m) -> !column
  %p = "melt.place"(%v) : (!column) -> !column
  %y = "melt.call"(%p) {target = "my.op.default", args = [{torch.operand = 0}]} : (!column) -> !column
  return %y : !column
}

// CHECK-LABEL: func.func @an_empty_result_launches_nothing
// CHECK-NEXT: "melt.empty"
// CHECK-NEXT: return
func.func @an_empty_result_launches_nothing(%x: tensor<0x5xf32>) -> tensor<0x5xf32> {
  %y = "melt.elementwise"(%x) {fn = "exp"} : (tensor<0x5xf32>) -> tensor<0x5xf32>
  return %y : tensor<0x5xf32>
}
