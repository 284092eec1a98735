// Every operation prints as text and as bytecode that read back unchanged.
// RUN: remelt-opt %s -o %t.mlir
// RUN: filecheck %s < %t.mlir
// RUN: remelt-opt %t.mlir | diff %t.mlir -
// RUN: remelt-opt %s --emit-bytecode -o %t.mlirbc
// RUN: remelt-opt %t.mlirbc | diff %t.mlir -
// RUN: remelt-opt %s --mlir-print-debuginfo --mlir-print-op-generic | remelt-opt | diff %t.mlir -

!row = tensor<4xf32>
!indices = tensor<4xi64>
!rows = tensor<?x4xf32, {sizes = ["s0", 4]}>
!columns = tensor<?x4xf32, {sizes = ["s0", 4], strides = [1, "s0"]}>

// CHECK-LABEL: func.func @compute
func.func @compute(%x: !row, %seed: tensor<i64>) {
  // CHECK: "melt.constant"() {value = 0xFFF0000000000000 : f64} : () -> tensor<4xf32>
  %constant = "melt.constant"() {value = 0xFFF0000000000000 : f64} : () -> !row
  // CHECK: "melt.iota"() {expr = "3 - d0"}
  %iota = "melt.iota"() {expr = "3 - d0"} : () -> !indices
  // CHECK: "melt.elementwise"({{.*}}) {fn = "maximum", phase = "forward", recompute = "must"}
  %max = "melt.elementwise"(%x, %constant) {fn = "maximum", phase = "forward", recompute = "must"} : (!row, !row) -> !row
  // CHECK: "melt.cast"({{.*}}) : (tensor<4xf32>) -> tensor<4xbf16>
  %cast = "melt.cast"(%x) : (!row) -> tensor<4xbf16>
  // CHECK: "melt.bitcast"({{.*}}) : (tensor<4xf32>) -> tensor<4xui32>
  %bits = "melt.bitcast"(%x) : (!row) -> tensor<4xui32>
  // CHECK: "melt.random"({{.*}}) {stream = 2 : i64}
  %random = "melt.random"(%seed) {stream = 2} : (tensor<i64>) -> !row
  // CHECK: "melt.philox"({{.*}}) {position = "d0*2"}
  %state = "melt.global"() {key = "state"} : () -> tensor<5xi64>
  %words = "melt.philox"(%state) {position = "d0*2"} : (tensor<5xi64>) -> tensor<4xui32>
  // CHECK: "melt.draw"() {count = 9 : i64, threshold = 5 : i64} : () -> tensor<2xui8>
  %drawn = "melt.draw"() {count = 9, threshold = 5} : () -> tensor<2xui8>
  %mask = "melt.cast"(%x) : (!row) -> tensor<4xi1>
  // CHECK: "melt.pack_bits"({{.*}}) : (tensor<4xi1>) -> tensor<1xui8>
  %packed = "melt.pack_bits"(%mask) : (tensor<4xi1>) -> tensor<1xui8>
  // CHECK: "melt.unpack_bits"({{.*}}) : (tensor<1xui8>) -> tensor<4xi1>
  %unpacked = "melt.unpack_bits"(%packed) : (tensor<1xui8>) -> tensor<4xi1>
  // CHECK: :2 = "melt.reduce"({{.*}}) {axes = [0], kind = "softmax"}
  %folded:2 = "melt.reduce"(%x) {kind = "softmax", axes = [0]} : (!row) -> (tensor<1xf32>, tensor<1xf32>)
  // CHECK: "melt.reduce"({{.*}}) {axes = [0], kind = "sum", partial}
  %parts = "melt.reduce"(%x) {kind = "sum", axes = [0], partial} : (!row) -> tensor<2x1xf32>
  // CHECK: "melt.scan"({{.*}}) {axis = 0 : i64, kind = "sum", reverse}
  %running = "melt.scan"(%x) {kind = "sum", axis = 0, reverse} : (!row) -> !row
  return
}

// CHECK-LABEL: func.func @indexing
func.func @indexing(%x: !row, %rows: !rows, %i: !indices) {
  // CHECK: "melt.view"({{.*}}) {map = ["s0 - 1", "d0"]} : (tensor<?x4xf32, {sizes = ["s0", 4]}>)
  %last = "melt.view"(%rows) {map = ["s0 - 1", "d0"]} : (!rows) -> !row
  // CHECK: "melt.reshape"({{.*}} -> tensor<?xf32, {sizes = ["s0*4"]}>
  %flat = "melt.reshape"(%rows) : (!rows) -> tensor<?xf32, {sizes = ["s0*4"]}>
  // CHECK: "melt.pad"({{.*}}) {map = ["d0 - 1"], value = 0.000000e+00 : f64}
  %padded = "melt.pad"(%x) {map = ["d0 - 1"], value = 0.0} : (!row) -> tensor<6xf32>
  // CHECK: "melt.concat"({{.*}}) {axis = 0 : i64}
  %joined = "melt.concat"(%x, %last) {axis = 0} : (!row, !row) -> tensor<8xf32>
  // CHECK: "melt.gather"({{.*}}) {map = ["i0", "d0"]}
  %picked = "melt.gather"(%rows, %i) {map = ["i0", "d0"]} : (!rows, !indices) -> !row
  // CHECK: "melt.scatter"({{.*}}) {combine = "add", map = ["i0", "d0"]}
  %put = "melt.scatter"(%rows, %x, %i) {map = ["i0", "d0"], combine = "add"} : (!rows, !row, !indices) -> !rows
  return
}

// CHECK-LABEL: func.func @variadics_mix_types
func.func @variadics_mix_types(%x: !row, %i: !indices) {
  // CHECK-NEXT: "melt.fusion"(%arg0, %arg1) ({
  // CHECK: "melt.yield"({{.*}}) : (tensor<4xi64>, tensor<4xf32>) -> ()
  // CHECK-NEXT: }) : (tensor<4xf32>, tensor<4xi64>) -> (tensor<4xi64>, tensor<4xf32>)
  %swapped:2 = "melt.fusion"(%x, %i) ({
  ^bb0(%a: !row, %b: !indices):
    "melt.yield"(%b, %a) : (!indices, !row) -> ()
  }) : (!row, !indices) -> (!indices, !row)
  return
}

// CHECK-LABEL: func.func @communication
func.func @communication(%x: !row, %a: tensor<1x2xf32, {strides = [4, 1]}>) {
  // CHECK: "melt.assume"() {sizes = ["s0 - 1"]}
  "melt.assume"() {sizes = ["s0 - 1"]} : () -> ()
  // CHECK: "melt.collective"({{.*}}) {group = "0", kind = "all_reduce", needs = [0], number = 2 : i64, op = "max"}
  %y = "melt.collective"(%x) {kind = "all_reduce", op = "max", group = "0", number = 2, needs = [0]} : (!row) -> !row
  // CHECK: "melt.bucket"({{.*}}) {offsets = [0, 2]}
  %bucket = "melt.bucket"(%a, %a) {offsets = [0, 2]} : (tensor<1x2xf32, {strides = [4, 1]}>, tensor<1x2xf32, {strides = [4, 1]}>) -> tensor<1x4xf32>
  // CHECK: %[[TOKEN:.*]] = "melt.start"({{.*}}) {group = "0", kind = "broadcast", root = 1 : i64}
  %token = "melt.start"(%y) {kind = "broadcast", root = 1, group = "0"} : (!row) -> !melt.object<"">
  // CHECK: "melt.wait"(%[[TOKEN]])
  %z = "melt.wait"(%token) : (!melt.object<"">) -> !row
  return
}

// CHECK-LABEL: func.func @host
func.func @host(%x: !row, %rows: !rows) {
  // CHECK: "melt.place"({{.*}}) {owner = 0 : i64} {{.*}} strides = [1, "s0"]}>
  %placed = "melt.place"(%rows) {owner = 0} : (!rows) -> !columns
  // CHECK: "melt.alias"({{.*}}) {offset = "s0"}
  %alias = "melt.alias"(%rows) {offset = "s0"} : (!rows) -> tensor<2xf32>
  // CHECK: "melt.global"() {key = "gr\C3\B6\C3\9Fe"}
  %global = "melt.global"() {key = "größe"} : () -> !row
  // CHECK: "melt.size"() : () -> !melt.object<"s0*2">
  %size = "melt.size"() : () -> !melt.object<"s0*2">
  // CHECK: "melt.call"({{.*}}) {args = [{torch.operand = 0 : i64}, 0], kwargs = {dtype = {torch.dtype = "float32"}}, target = "aten.cumsum.default"}
  %called = "melt.call"(%x) {target = "aten.cumsum.default", args = [{torch.operand = 0}, 0], kwargs = {dtype = {torch.dtype = "float32"}}} : (!row) -> !row
  // CHECK: "melt.fusion"({{.*}}) ({
  // CHECK-NEXT: ^bb0(%[[IN:.*]]: tensor<4xf32>):
  // CHECK-NEXT: %[[OUT:.*]] = "melt.elementwise"(%[[IN]])
  // CHECK-NEXT: "melt.yield"(%[[OUT]])
  %fused = "melt.fusion"(%x) ({
  ^bb0(%in: !row):
    %out = "melt.elementwise"(%in) {fn = "exp"} : (!row) -> !row
    "melt.yield"(%out) : (!row) -> ()
  }) : (!row) -> !row
  // CHECK: "melt.empty"(%{{.*}})
  %empty = "melt.empty"(%called) : (!row) -> !row
  // CHECK: "melt.launch"({{.*}}) {kernel = "k0", limits = ["s0*4"], sizes = ["s0"]}
  %launched = "melt.launch"(%rows, %empty) {kernel = "k0", sizes = ["s0"], limits = ["s0*4"]} : (!rows, !row) -> !row
  // CHECK: "melt.store"(
  "melt.store"(%x, %launched) : (!row, !row) -> ()
  // CHECK: "melt.free"(
  "melt.free"(%fused, %size) : (!row, !melt.object<"s0*2">) -> ()
  return
}

// CHECK-LABEL: func.func @products
func.func @products(%x: !rows, %w: tensor<4x4xf32>, %bias: !row, %bytes: tensor<2x4x4xi8>) {
  // CHECK: "melt.contract"(%arg0, %arg1, %arg2) {alpha = 2 : i64, beta = 5.000000e-01 : f64}
  %whole = "melt.contract"(%x, %w, %bias) {alpha = 2, beta = 0.5} : (!rows, tensor<4x4xf32>, !row) -> !rows
  // CHECK: "melt.contract"(%arg3, %arg3) {chain = 64 : i64, dot, partial} {{.*}} -> tensor<3x2x4x4xi32>
  %planned = "melt.contract"(%bytes, %bytes) {chain = 64, dot, partial} : (tensor<2x4x4xi8>, tensor<2x4x4xi8>) -> tensor<3x2x4x4xi32>
  return
}

// CHECK-LABEL: func.func @attention
func.func @attention(%x: tensor<4x4xf32>, %mask: tensor<4x4xi1>) {
  // CHECK: "melt.attention"(%arg0, %arg0, %arg0, %arg1) ({
  // CHECK: }) {scores = 1 : i64, softmax, sums = ["keys"], zeros}
  %y, %peak, %total = "melt.attention"(%x, %x, %x, %mask) ({ ^bb0(%s: tensor<4x4xf32>, %m: tensor<4x4xi1>):
    %one = "melt.constant"() {value = 1.0} : () -> tensor<4x4xf32>
    "melt.yield"(%m, %one, %s) : (tensor<4x4xi1>, tensor<4x4xf32>, tensor<4x4xf32>) -> ()
  }) {scores = 1, sums = ["keys"], softmax, zeros}
    : (tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xi1>) -> (tensor<4x4xf32>, tensor<4x1xf32>, tensor<4x1xf32>)
  return
}

// CHECK-LABEL: func.func @convolutions
func.func @convolutions(%x: tensor<2x8x4xf32>, %filter: tensor<1x6x4x3xf32>) {
  // CHECK: "melt.convolve"(%arg0, %arg1) {chain = 32 : i64, dilations = [1], padding = [1], strides = [2], transposed}
  %y = "melt.convolve"(%x, %filter) {strides = [2], dilations = [1], padding = [1], chain = 32, transposed}
    : (tensor<2x8x4xf32>, tensor<1x6x4x3xf32>) -> tensor<2x15x6xf32>
  // CHECK: "melt.correlate"(%0, %arg0) {dilations = [1], padding = [1], partial, strides = [2]}
  %parts = "melt.correlate"(%y, %x) {strides = [2], dilations = [1], padding = [1], partial}
    : (tensor<2x15x6xf32>, tensor<2x8x4xf32>) -> tensor<2x1x4x6x3xf32>
  return
}
