// RUN: remelt-opt %s --lower-collectives --fuse --overlap-collectives | filecheck %s
// RUN: remelt-opt %s --lower-collectives --fuse --overlap-collectives --plan-memory | filecheck %s --check-prefix=PLANNED

!half = tensor<256x512xf32>
!m = tensor<512x512xf32>
#operands = [{torch.operand = 0}, {torch.operand = 1}]

// CHECK-LABEL: func.func @the_next_weight_is_fetched_during_a_product
// CHECK-NEXT: %[[A:.*]] = "melt.start"(%arg1)
// CHECK-NEXT: %[[B:.*]] = "melt.start"(%arg2)
// CHECK-NEXT: "melt.wait"(%[[A]])
// CHECK-NEXT: "melt.call"
// CHECK-NEXT: "melt.wait"(%[[B]])
func.func @the_next_weight_is_fetched_during_a_product(%x: !m, %a: !half, %b: !half) -> !m {
  %0 = "melt.collective"(%a) {kind = "all_gather", ranks = 2, group = "0", number = 0, needs = []} : (!half) -> !m
  %y = "melt.call"(%x, %0) {target = "aten.mm.default", args = #operands} : (!m, !m) -> !m
  %1 = "melt.collective"(%b) {kind = "all_gather", ranks = 2, group = "0", number = 1, needs = []} : (!half) -> !m
  %z = "melt.call"(%y, %1) {target = "aten.mm.default", args = #operands} : (!m, !m) -> !m
  return %z : !m
}

// CHECK-LABEL: func.func @unless_that_would_break_the_budget
// CHECK-NEXT: "melt.start"
// CHECK-NEXT: "melt.wait"
// CHECK-NEXT: "melt.call"
// CHECK-NEXT: "melt.start"
func.func @unless_that_would_break_the_budget(%x: tensor<1x512xf32>, %a: !half, %b: !half) -> tensor<1x512xf32> attributes {melt.peak_limit = 1500000} {
  %0 = "melt.collective"(%a) {kind = "all_gather", ranks = 2, group = "0", number = 0, needs = []} : (!half) -> !m
  %y = "melt.call"(%x, %0) {target = "aten.mm.default", args = #operands} : (tensor<1x512xf32>, !m) -> tensor<1x512xf32>
  %1 = "melt.collective"(%b) {kind = "all_gather", ranks = 2, group = "0", number = 1, needs = []} : (!half) -> !m
  %z = "melt.call"(%y, %1) {target = "aten.mm.default", args = #operands} : (tensor<1x512xf32>, !m) -> tensor<1x512xf32>
  return %z : tensor<1x512xf32>
}

// The start passes the product before it, and the wait passes both its view and that product.
// CHECK-LABEL: func.func @a_view_does_not_wait
// CHECK-NEXT: %[[SENT:.*]] = "melt.call"(%arg0, %arg1)
// CHECK-NEXT: "melt.start"(%[[SENT]])
// CHECK-NEXT: "melt.call"(%arg1, %arg1)
// CHECK-NEXT: "melt.call"
// CHECK-NEXT: "melt.wait"
// CHECK-NEXT: "melt.alias"

// The payload is dead after the start, and just the size that the products need.
// PLANNED-LABEL: func.func @a_view_does_not_wait
// PLANNED: "melt.start"(%[[SENT:.*]], %[[OUT:.*]]) {
// PLANNED-NOT: %[[SENT]])
// PLANNED: "melt.wait"(%{{.*}}, %[[SENT]], %[[OUT]])
func.func @a_view_does_not_wait(%x: !m, %w: !m) -> !m {
  %other = "melt.call"(%w, %w) {target = "aten.mm.default", args = #operands} : (!m, !m) -> !m
  %sent = "melt.call"(%x, %w) {target = "aten.mm.default", args = #operands} : (!m, !m) -> !m
  %0 = "melt.collective"(%sent) {kind = "all_to_all", sends = [256, 256], receives = [256, 256], group = "0", number = 0, needs = []} : (!m) -> !m
  %t = "melt.view"(%0) {map = ["d1", "d0"]} : (!m) -> !m
  %placed = "melt.place"(%t) : (!m) -> tensor<512x512xf32, {strides = [1, 512]}>
  %more = "melt.call"(%other, %w) {target = "aten.mm.default", args = #operands} : (!m, !m) -> !m
  %y = "melt.call"(%more, %placed) {target = "aten.mm.default", args = #operands} : (!m, tensor<512x512xf32, {strides = [1, 512]}>) -> !m
  return %y : !m
}
