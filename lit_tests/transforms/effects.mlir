// RUN: remelt-opt %s --fuse --plan-memory | filecheck %s

!v = tensor<4xf32>

// CHECK-LABEL: func.func @only_the_last_write_is_made
// CHECK: fn = "sin"
// CHECK-NEXT: fn = "cos"
// CHECK: "melt.yield"(%{{[0-9]+}}) :
// CHECK-NOT: "melt.fusion"
func.func @only_the_last_write_is_made(%x: !v) {
  %a = "melt.elementwise"(%x) {fn = "sin"} : (!v) -> !v
  "melt.store"(%x, %a) : (!v, !v) -> ()
  %b = "melt.elementwise"(%a) {fn = "cos"} : (!v) -> !v
  "melt.store"(%x, %b) : (!v, !v) -> ()
  return
}

// CHECK-LABEL: func.func @an_unused_lookup_stays_between_the_writes
// CHECK: "melt.fusion"(%arg0, %arg0)
// CHECK: "melt.gather"
// CHECK: }) {{.*}}may_fail
// CHECK: "melt.fusion"({{.*}}, %arg1)
func.func @an_unused_lookup_stays_between_the_writes(%x: !v, %y: !v, %table: !v, %i: tensor<4xi64>) {
  %a = "melt.elementwise"(%x) {fn = "sin"} : (!v) -> !v
  "melt.store"(%x, %a) : (!v, !v) -> ()
  %found = "melt.gather"(%table, %i) {map = ["i0"], may_fail} : (!v, tensor<4xi64>) -> !v
  %b = "melt.elementwise"(%y) {fn = "cos"} : (!v) -> !v
  "melt.store"(%y, %b) : (!v, !v) -> ()
  return
}

// CHECK-LABEL: func.func @nothing_fuses_across_an_unknown_call
// CHECK: fn = "sin"
// CHECK: target = "custom.touch.default"
// CHECK: fn = "cos"
func.func @nothing_fuses_across_an_unknown_call(%x: !v) -> !v {
  %a = "melt.elementwise"(%x) {fn = "sin"} : (!v) -> !v
  "melt.call"() {args = [], effects = "ordered", target = "custom.touch.default"} : () -> ()
  %b = "melt.elementwise"(%a) {fn = "cos"} : (!v) -> !v
  return %b : !v
}
