// RUN: remelt-opt %s --fuse | filecheck %s

!m = tensor<256x256xf32>

// The product comes unplanned.
// CHECK-LABEL: func.func @prologue_and_epilogue
// CHECK-NEXT: %[[Y:.*]] = "melt.fusion"
// CHECK: "melt.cast"
// CHECK: "melt.contract"{{.*}} {chain =
// CHECK: fn = "tanh"
// CHECK-NOT: melt.fusion
// CHECK: return %[[Y]]
func.func @prologue_and_epilogue(%x: !m, %bytes: tensor<256x256xi8>) -> !m {
  %w = "melt.cast"(%bytes) : (tensor<256x256xi8>) -> !m
  %p = "melt.contract"(%x, %w) : (!m, !m) -> !m
  %y = "melt.elementwise"(%p) {fn = "tanh"} : (!m) -> !m
  return %y : !m
}

// CHECK-LABEL: func.func @rows_and_columns_are_summed_in_the_epilogue
// CHECK-NEXT: :3 = "melt.fusion"
// CHECK-NOT: melt.fusion
func.func @rows_and_columns_are_summed_in_the_epilogue(%x: !m) -> (!m, tensor<256x1xf32>, tensor<4x1x256xf32>) {
  %p = "melt.contract"(%x, %x) : (!m, !m) -> !m
  %r = "melt.reduce"(%p) {kind = "sum", axes = [1]} : (!m) -> tensor<256x1xf32>
  %c = "melt.reduce"(%p) {kind = "sum", axes = [0], partial} : (!m) -> tensor<4x1x256xf32>
  return %p, %r, %c : !m, tensor<256x1xf32>, tensor<4x1x256xf32>
}

// CHECK-LABEL: func.func @three_products_share_an_operand_and_a_fourth_does_not_fit
// CHECK-NEXT: :3 = "melt.fusion"
// CHECK: "melt.fusion"(%arg0, %arg4)
func.func @three_products_share_an_operand_and_a_fourth_does_not_fit(%x: !m, %a: !m, %b: !m, %c: !m, %d: !m) -> (!m, !m, !m, !m) {
  %0 = "melt.contract"(%x, %a) : (!m, !m) -> !m
  %1 = "melt.contract"(%x, %b) : (!m, !m) -> !m
  %2 = "melt.contract"(%x, %c) : (!m, !m) -> !m
  %3 = "melt.contract"(%x, %d) : (!m, !m) -> !m
  return %0, %1, %2, %3 : !m, !m, !m, !m
}

// CHECK-LABEL: func.func @a_sum_of_unrelated_products_joins_the_second
// CHECK-NEXT: %[[FIRST:.*]] = "melt.fusion"(%arg0)
// CHECK: "melt.fusion"(%arg1, %[[FIRST]])
// CHECK: refusals = ["their products share no operand"]
func.func @a_sum_of_unrelated_products_joins_the_second(%a: !m, %b: !m) -> !m {
  %0 = "melt.contract"(%a, %a) : (!m, !m) -> !m
  %1 = "melt.contract"(%b, %b) : (!m, !m) -> !m
  %y = "melt.elementwise"(%0, %1) {fn = "add"} : (!m, !m) -> !m
  return %y : !m
}

// CHECK-LABEL: func.func @orders_of_addition_differ
// CHECK: refusals = ["their products have different shapes or types"]
func.func @orders_of_addition_differ(%x: !m, %a: !m, %b: !m) -> !m {
  %0 = "melt.contract"(%x, %a) {chain = 64} : (!m, !m) -> !m
  %1 = "melt.contract"(%x, %b) {chain = 128} : (!m, !m) -> !m
  %y = "melt.elementwise"(%0, %1) {fn = "add"} : (!m, !m) -> !m
  return %y : !m
}

// Between two products, it belongs to the first.
// CHECK-LABEL: func.func @an_activation_is_computed_once
// CHECK: "melt.contract"
// CHECK-NEXT: fn = "neg"
// CHECK: "melt.fusion"
// CHECK-NOT: fn = "neg"
func.func @an_activation_is_computed_once(%x: !m) -> !m {
  %p = "melt.contract"(%x, %x) : (!m, !m) -> !m
  %h = "melt.elementwise"(%p) {fn = "neg"} : (!m) -> !m
  %y = "melt.contract"(%h, %x) : (!m, !m) -> !m
  return %y : !m
}

// CHECK-LABEL: func.func @a_transposed_residual
// CHECK: refusals = ["the product's epilogue would have to gather an operand"]
func.func @a_transposed_residual(%x: !m, %r: !m) -> !m {
  %p = "melt.contract"(%x, %x) : (!m, !m) -> !m
  %t = "melt.view"(%r) {map = ["d1", "d0"]} : (!m) -> !m
  %y = "melt.elementwise"(%p, %t) {fn = "add"} : (!m, !m) -> !m
  return %y : !m
}

// CHECK-LABEL: func.func @long_rows
// CHECK: refusals = ["a block of the product would have to hold whole rows"]
func.func @long_rows(%x: !m, %w: tensor<256x50000xf32>) -> tensor<256x1xf32> {
  %p = "melt.contract"(%x, %w) : (!m, tensor<256x50000xf32>) -> tensor<256x50000xf32>
  %y = "melt.reduce"(%p) {kind = "max", axes = [1]} : (tensor<256x50000xf32>) -> tensor<256x1xf32>
  return %y : tensor<256x1xf32>
}

// CHECK-LABEL: func.func @whole_columns
// CHECK: refusals = ["it reduces other axes than the product's last"]
func.func @whole_columns(%x: !m) -> tensor<1x256xf32> {
  %p = "melt.contract"(%x, %x) : (!m, !m) -> !m
  %y = "melt.reduce"(%p) {kind = "sum", axes = [0]} : (!m) -> tensor<1x256xf32>
  return %y : tensor<1x256xf32>
}

// CHECK-LABEL: func.func @maxima_of_columns
// CHECK: refusals = ["an epilogue reduces columns only by sums"]
func.func @maxima_of_columns(%x: !m) -> tensor<4x1x256xf32> {
  %p = "melt.contract"(%x, %x) : (!m, !m) -> !m
  %y = "melt.reduce"(%p) {kind = "max", axes = [0], partial} : (!m) -> tensor<4x1x256xf32>
  return %y : tensor<4x1x256xf32>
}

!batch = tensor<2x64x64xf32>

// CHECK-LABEL: func.func @columns_of_a_batch
// CHECK: refusals = ["it reduces other axes than the rows of the product's one matrix"]
func.func @columns_of_a_batch(%x: !batch) -> tensor<4x2x1x64xf32> {
  %p = "melt.contract"(%x, %x) : (!batch, !batch) -> !batch
  %y = "melt.reduce"(%p) {kind = "sum", axes = [1], partial} : (!batch) -> tensor<4x2x1x64xf32>
  return %y : tensor<4x2x1x64xf32>
}

// CHECK-LABEL: func.func @an_operand_of_the_epilogue_comes_late
// CHECK: refusals = ["the product would have to wait, and keep its operands meanwhile"]
func.func @an_operand_of_the_epilogue_comes_late(%x: !m, %z: !m) -> !m {
  %p = "melt.contract"(%x, %x) : (!m, !m) -> !m
  %c = "melt.call"(%z, %z) {target = "aten.mm.default", args = [{torch.operand = 0}, {torch.operand = 1}]} : (!m, !m) -> !m
  %y = "melt.elementwise"(%p, %c) {fn = "add"} : (!m, !m) -> !m
  return %y : !m
}
