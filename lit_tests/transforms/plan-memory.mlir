// RUN: remelt-opt %s --fuse --plan-memory | filecheck %s
// RUN: not remelt-opt %s --plan-memory 2>&1 | filecheck %s --check-prefix=UNFUSED

// UNFUSED: error: 'melt.elementwise' is outside a fusion: run 'fuse' first

!m = tensor<512x512xf32>
#operands = [{torch.operand = 0}, {torch.operand = 1}]

// CHECK-LABEL: func.func @a_dying_operand_is_overwritten_and_a_dead_buffer_reused
// CHECK-NEXT: %[[A:.*]] = "melt.call"
// CHECK-NEXT: %[[B:.*]] = "melt.fusion"(%[[A]], %[[A]])
// CHECK: "melt.free"(%[[A]])
// CHECK: %[[C:.*]] = "melt.call"(%[[B]], %arg0)
// CHECK: %[[OLD:.*]] = "melt.empty"(%[[B]])
// CHECK: "melt.call"(%[[C]], %arg0, %[[OLD]]) {{.*}}"aten.mm.out"
func.func @a_dying_operand_is_overwritten_and_a_dead_buffer_reused(%x: !m) -> !m {
  %a = "melt.call"(%x, %x) {target = "aten.mm.default", args = #operands} : (!m, !m) -> !m
  %b = "melt.elementwise"(%a) {fn = "exp"} : (!m) -> !m
  %c = "melt.call"(%b, %x) {target = "aten.mm.default", args = #operands} : (!m, !m) -> !m
  %d = "melt.call"(%c, %x) {target = "aten.mm.default", args = #operands} : (!m, !m) -> !m
  return %d : !m
}

// CHECK-LABEL: func.func @an_argument_is_updated_in_place
// CHECK-NEXT: "melt.fusion"(%arg0, %arg0)
// CHECK-NOT: melt.fusion
// CHECK: return
func.func @an_argument_is_updated_in_place(%x: !m) {
  %y = "melt.elementwise"(%x) {fn = "exp"} : (!m) -> !m
  "melt.store"(%x, %y) : (!m, !m) -> ()
  return
}

// CHECK-LABEL: func.func @but_not_from_its_own_transpose
// CHECK-NEXT: %[[NEW:.*]] = "melt.empty"()
// CHECK-NEXT: %[[Y:.*]] = "melt.fusion"(%arg0, %[[NEW]])
// CHECK: "melt.fusion"(%[[Y]], %arg0)
func.func @but_not_from_its_own_transpose(%x: !m) {
  %t = "melt.view"(%x) {map = ["d1", "d0"]} : (!m) -> !m
  %y = "melt.elementwise"(%t) {fn = "exp"} : (!m) -> !m
  "melt.store"(%x, %y) : (!m, !m) -> ()
  return
}

// CHECK-LABEL: func.func @a_kernel_that_frees_memory_runs_early
// CHECK: "melt.call"
// CHECK: "melt.fusion"
// CHECK: "melt.call"
func.func @a_kernel_that_frees_memory_runs_early(%x: !m, %w: !m) -> (tensor<512x512xbf16>, !m) {
  %a = "melt.call"(%x, %x) {target = "aten.mm.default", args = #operands} : (!m, !m) -> !m
  %b = "melt.call"(%x, %w) {target = "aten.mm.default", args = #operands} : (!m, !m) -> !m
  %small = "melt.cast"(%a) : (!m) -> tensor<512x512xbf16>
  return %small, %b : tensor<512x512xbf16>, !m
}
