// RUN: remelt-opt %s --split-input-file --form-attention | filecheck %s

!x = tensor<64x64xf32>
!row = tensor<64x1xf32>

// The mask is the condition of the `where`, and the block keeps the work between the products.
// CHECK-LABEL: func.func @masked
// CHECK-SAME: (%[[Q:.*]]: tensor<64x64xf32>, %[[K:.*]]: tensor<64x64xf32>, %[[V:.*]]: tensor<64x64xf32>, %[[MASK:.*]]: tensor<64x64xi1>)
// CHECK-NEXT: %[[RESULT:.*]]:3 = "melt.attention"(%[[Q]], %[[K]], %[[V]], %[[MASK]])
// CHECK-NEXT: ^bb0(%[[SCORE:.*]]: tensor<64x64xf32>, %[[SEEN:.*]]: tensor<64x64xi1>)
// CHECK: %[[LOGITS:.*]] = "melt.elementwise"(%[[SEEN]], %[[SCORE]], %{{.*}}) {fn = "where"}
// CHECK: "melt.yield"(%[[SEEN]], %{{.*}}, %[[LOGITS]])
// CHECK-NEXT: {scores = 1 : i64, softmax, sums = ["keys"]}
// CHECK-NEXT: return %[[RESULT]]#0
func.func @masked(%q: !x, %k: !x, %v: !x, %mask: tensor<64x64xi1>) -> !x {
  %s = "melt.contract"(%q, %k) : (!x, !x) -> !x
  %never = "melt.constant"() {value = 0xFFF0000000000000 : f64} : () -> !x
  %l = "melt.elementwise"(%mask, %s, %never) {fn = "where"} : (tensor<64x64xi1>, !x, !x) -> !x
  %peak, %total = "melt.reduce"(%l) {kind = "softmax", axes = [1]} : (!x) -> (!row, !row)
  %peaks = "melt.view"(%peak) {map = ["d0", 0]} : (!row) -> !x
  %gap = "melt.elementwise"(%l, %peaks) {fn = "sub"} : (!x, !x) -> !x
  %power = "melt.elementwise"(%gap) {fn = "exp"} : (!x) -> !x
  %one = "melt.constant"() {value = 1.0} : () -> !row
  %share = "melt.elementwise"(%one, %total) {fn = "div"} : (!row, !row) -> !row
  %shares = "melt.view"(%share) {map = ["d0", 0]} : (!row) -> !x
  %w = "melt.elementwise"(%power, %shares) {fn = "mul"} : (!x, !x) -> !x
  %o = "melt.contract"(%w, %v) : (!x, !x) -> !x
  return %o : !x
}

// CHECK-LABEL: func.func @not_normalised
// CHECK-NEXT: "melt.contract"{{.*}}reason = "its weights are not the softmax times a factor of their own"
// CHECK-NOT: melt.attention
func.func @not_normalised(%q: !x, %k: !x, %v: !x) -> !x {
  %s = "melt.contract"(%q, %k) : (!x, !x) -> !x
  %peak, %total = "melt.reduce"(%s) {kind = "softmax", axes = [1]} : (!x) -> (!row, !row)
  %peaks = "melt.view"(%peak) {map = ["d0", 0]} : (!row) -> !x
  %gap = "melt.elementwise"(%s, %peaks) {fn = "sub"} : (!x, !x) -> !x
  %power = "melt.elementwise"(%gap) {fn = "exp"} : (!x) -> !x
  %o = "melt.contract"(%power, %v) : (!x, !x) -> !x
  return %o : !x
}
