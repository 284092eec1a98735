// RUN: remelt-opt %s --plan-reductions --fuse --plan-memory --choose-schedules | sed 's/ : i64//g' | filecheck %s

// Vectors lie across rows of three, which are transposed into a tile.
// CHECK-LABEL: func.func @short_rows(
// CHECK: kind = "staged", lanes = "v0", loops = ["v0: parallel 100000", "v1: row 3"]
!short = tensor<100000x3xf32>
func.func @short_rows(%x: !short) -> !short attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  %total = "melt.reduce"(%x) {kind = "sum", axes = [1]} : (!short) -> tensor<100000x1xf32>
  %wide = "melt.view"(%total) {map = ["d0", 0]} : (tensor<100000x1xf32>) -> !short
  %y = "melt.elementwise"(%x, %wide) {fn = "div"} : (!short, !short) -> !short
  return %y : !short
}

// A scan down columns reads memory in order, with the totals of a block of columns in scratch.
// CHECK-LABEL: func.func @scan_down_columns(
// CHECK: kind = "scan", loops = ["v0: parallel 64", "v1: row 100", "v2: parallel 240"], scanned_columns = 256
!cube = tensor<64x100x240xf32>
func.func @scan_down_columns(%x: !cube) -> !cube attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  %y = "melt.scan"(%x) {kind = "sum", axis = 1} : (!cube) -> !cube
  return %y : !cube
}

// Sums over different axes read their operand once: each adds to a slab of its own.
// CHECK-LABEL: func.func @guests(
// CHECK: "melt.fusion"
// CHECK-NOT: "melt.fusion"
// CHECK: {axes = [0, 1], kind = "sum", partial}
// CHECK-NOT: "melt.fusion"
// CHECK: {axes = [0, 2], kind = "sum", partial}
!many = tensor<2048x24x40xf32>
func.func @guests(%x: !many) -> (tensor<1x1x40xf32>, tensor<1x24x1xf32>) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  %a = "melt.reduce"(%x) {kind = "sum", axes = [0, 1]} : (!many) -> tensor<1x1x40xf32>
  %b = "melt.reduce"(%x) {kind = "sum", axes = [0, 2]} : (!many) -> tensor<1x24x1xf32>
  return %a, %b : tensor<1x1x40xf32>, tensor<1x24x1xf32>
}

// A large result bypasses the caches, unless each row's last stores would share a line with it.
// CHECK-LABEL: func.func @whole_lines(
// CHECK: streaming = ["out0"]
// CHECK-LABEL: func.func @shared_lines(
// CHECK-NOT: streaming
!whole = tensor<100000x80xf32>
func.func @whole_lines(%x: !whole, %bias: tensor<80xf32>) -> !whole attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  %wide = "melt.view"(%bias) {map = ["d1"]} : (tensor<80xf32>) -> !whole
  %y = "melt.elementwise"(%x, %wide) {fn = "add"} : (!whole, !whole) -> !whole
  return %y : !whole
}
!shared = tensor<100000x72xf32>
func.func @shared_lines(%x: !shared, %bias: tensor<72xf32>) -> !shared attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  %wide = "melt.view"(%bias) {map = ["d1"]} : (tensor<72xf32>) -> !shared
  %y = "melt.elementwise"(%x, %wide) {fn = "add"} : (!shared, !shared) -> !shared
  return %y : !shared
}
