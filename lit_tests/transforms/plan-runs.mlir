// RUN: remelt-opt %s --split-input-file --fuse --plan-memory --plan-runs | filecheck %s
// RUN: remelt-opt %s --split-input-file --fuse --plan-memory --plan-runs --plan-runs | filecheck %s

// Nothing is allocated between the kernels, and the third temporary takes the first one's place.
// CHECK-LABEL: func.func @chain
// CHECK: %[[ARENA:.*]] = "melt.empty"() : () -> tensor<8192xui8>
// CHECK-NEXT: %[[RESULT:.*]] = "melt.empty"() : () -> tensor<32x32xf32>
// CHECK-NEXT: "melt.empty"(%[[ARENA]]) {offset = 0 :
// CHECK-NOT: "melt.empty"()
// CHECK: "melt.empty"(%[[ARENA]]) {offset = 4096 :
// CHECK-NOT: "melt.empty"()
// CHECK: "melt.empty"(%[[ARENA]]) {offset = 0 :
// CHECK-NOT: "melt.empty"()
// CHECK: "melt.fusion"({{.*}}, %[[RESULT]])
// CHECK: "melt.free"({{.*}}%[[ARENA]])
// CHECK-NEXT: return
!t = tensor<32x32xf32>
func.func @chain(%x: !t) -> !t attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  %a = "melt.contract"(%x, %x) : (!t, !t) -> !t
  %b = "melt.contract"(%a, %a) : (!t, !t) -> !t
  %c = "melt.contract"(%b, %b) : (!t, !t) -> !t
  %d = "melt.contract"(%c, %c) : (!t, !t) -> !t
  return %d : !t
}

// -----

// A call ends a run, and an arena would be too large for tensors of 36 MiB.
// CHECK-LABEL: func.func @apart
// CHECK-NOT: offset
!t = tensor<3072x3072xf32>
func.func @apart(%x: !t, %s: tensor<8x8xf32>) -> (!t, tensor<8x8xf32>) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  %p = "melt.contract"(%s, %s) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  %q = "melt.call"(%p) {target = "aten.erfinv.default", args = [{torch.operand = 0}]} : (tensor<8x8xf32>) -> tensor<8x8xf32>
  %a = "melt.contract"(%x, %x) : (!t, !t) -> !t
  %b = "melt.contract"(%a, %a) : (!t, !t) -> !t
  %c = "melt.contract"(%b, %a) : (!t, !t) -> !t
  return %c, %q : !t, tensor<8x8xf32>
}
