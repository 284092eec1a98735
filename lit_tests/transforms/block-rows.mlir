// RUN: remelt-opt %s --split-input-file --block-rows | filecheck %s

// Each block gives its rows of one result, and adds to the other.
// CHECK-LABEL: func.func @blocks0
// CHECK-SAME: melt.block_rows = 256
// CHECK: "melt.view"{{.*}}"d0 + s_block*256 - 256"
// CHECK: "melt.contract"{{.*}} -> tensor<256x8192xf32>
// CHECK-COUNT-2: "melt.store"
// CHECK-LABEL: func.func @forward
// CHECK-NOT: tensor<2048x8192xf32>
// CHECK: "melt.call"{{.*}}{torch.function = "blocks0"}, 2048, 256{{.*}}"remelt.for_blocks"
// CHECK-NOT: tensor<2048x8192xf32>
// CHECK: return
!x = tensor<2048x8xf32>
!w = tensor<8x8192xf32>
!z = tensor<2048x8192xf32>
func.func @forward(%x: !x, %w: !w) -> (tensor<2048x1xf32>, tensor<1x8192xf32>) attributes {melt.target = "cpu:znver3"} {
  %z = "melt.contract"(%x, %w) : (!x, !w) -> !z
  %m = "melt.reduce"(%z) {kind = "max", axes = [1]} : (!z) -> tensor<2048x1xf32>
  %s = "melt.reduce"(%z) {kind = "sum", axes = [0]} : (!z) -> tensor<1x8192xf32>
  return %m, %s : tensor<2048x1xf32>, tensor<1x8192xf32>
}

// -----

// The gradient is linear in a scalar, so the loop forms it, and the backward scales it.
// CHECK-LABEL: func.func @blocks0
// CHECK-COUNT-2: "melt.contract"
// CHECK-LABEL: func.func @joint
// CHECK-SAME: %[[T:[a-z0-9]+]]: tensor<1x1xf32>)
// CHECK-NOT: %[[T]]
// CHECK: "remelt.for_blocks"
// CHECK-NOT: "remelt.for_blocks"
// CHECK: "melt.view"(%[[T]])
// CHECK: fn = "mul"
!x = tensor<2048x8xf32>
!w = tensor<8x8192xf32>
!z = tensor<2048x8192xf32>
!t = tensor<1x1xf32>
func.func @joint(%x: !x, %w: !w, %t: !t) -> (!t, !w) attributes {melt.target = "cpu:znver3", melt.forward_inputs = 2, melt.forward_outputs = 1} {
  %z = "melt.contract"(%x, %w) : (!x, !w) -> !z
  %e = "melt.elementwise"(%z) {fn = "exp"} : (!z) -> !z
  %loss = "melt.reduce"(%e) {kind = "sum", axes = [0, 1]} : (!z) -> !t
  %wide = "melt.view"(%t) {map = [0, 0]} : (!t) -> !z
  %dz = "melt.elementwise"(%wide, %e) {fn = "mul"} : (!z, !z) -> !z
  %turned = "melt.view"(%x) {map = ["d1", "d0"]} : (!x) -> tensor<8x2048xf32>
  %dw = "melt.contract"(%turned, %dz) : (tensor<8x2048xf32>, !z) -> !w
  return %loss, %dw : !t, !w
}

// -----

// What is returned exists in any case.
// CHECK-LABEL: func.func @returned
// CHECK-NOT: for_blocks
!x = tensor<2048x8xf32>
!w = tensor<8x8192xf32>
!z = tensor<2048x8192xf32>
func.func @returned(%x: !x, %w: !w) -> (tensor<2048x1xf32>, !z) attributes {melt.target = "cpu:znver3"} {
  %z = "melt.contract"(%x, %w) : (!x, !w) -> !z
  %m = "melt.reduce"(%z) {kind = "max", axes = [1]} : (!z) -> tensor<2048x1xf32>
  return %m, %z : tensor<2048x1xf32>, !z
}
