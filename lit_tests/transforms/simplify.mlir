// RUN: remelt-opt %s --simplify | filecheck %s

!m = tensor<4x8xf32>
!t = tensor<8x4xf32>

// CHECK-LABEL: func.func @views_compose
// CHECK-NEXT: return %arg0
func.func @views_compose(%x: !m) -> !m {
  %t = "melt.view"(%x) {map = ["d1", "d0"]} : (!m) -> !t
  %back = "melt.view"(%t) {map = ["d1", "d0"]} : (!t) -> !m
  return %back : !m
}

// A cast to a narrower float rounds, so only the widening pair cancels.
// CHECK-LABEL: func.func @casts
// CHECK-NEXT: %[[NARROW:.*]] = "melt.cast"(%arg0) {{.*}} -> tensor<4x8xbf16>
// CHECK-NEXT: %[[ROUNDED:.*]] = "melt.cast"(%[[NARROW]])
// CHECK-NEXT: return %arg0, %[[ROUNDED]]
func.func @casts(%x: !m) -> (!m, !m) {
  %wide = "melt.cast"(%x) : (!m) -> tensor<4x8xf64>
  %same = "melt.cast"(%wide) : (tensor<4x8xf64>) -> !m
  %narrow = "melt.cast"(%x) : (!m) -> tensor<4x8xbf16>
  %rounded = "melt.cast"(%narrow) : (tensor<4x8xbf16>) -> !m
  return %same, %rounded : !m, !m
}

// CHECK-LABEL: func.func @duplicates_merge_and_dead_code_goes
// CHECK-NEXT: %[[E:.*]] = "melt.elementwise"(%arg0) {fn = "exp"}
// CHECK-NEXT: "melt.call"() {{.*}}effects = "ordered"
// CHECK-NEXT: return %[[E]], %[[E]]
func.func @duplicates_merge_and_dead_code_goes(%x: !m) -> (!m, !m) {
  %a = "melt.elementwise"(%x) {fn = "exp"} : (!m) -> !m
  %b = "melt.elementwise"(%x) {fn = "exp"} : (!m) -> !m
  %dead = "melt.elementwise"(%x) {fn = "sin"} : (!m) -> !m
  "melt.call"() {target = "aten._print.default", args = ["here"], effects = "ordered"} : () -> ()
  return %a, %b : !m, !m
}

// CHECK-LABEL: func.func @a_sparse_gradient_accumulates_into_the_dense_one
// CHECK-NEXT: %[[SUM:.*]] = "melt.scatter"(%arg0, %arg1, %arg2)
// CHECK-NEXT: return %[[SUM]]
func.func @a_sparse_gradient_accumulates_into_the_dense_one(%dense: !m, %rows: !m, %i: tensor<4x8xi64>) -> !m {
  %zero = "melt.constant"() {value = 0.0} : () -> !m
  %sparse = "melt.scatter"(%zero, %rows, %i) {map = ["i0", "d1"], combine = "add"} : (!m, !m, tensor<4x8xi64>) -> !m
  %sum = "melt.elementwise"(%dense, %sparse) {fn = "add"} : (!m, !m) -> !m
  return %sum : !m
}
