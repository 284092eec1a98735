// RUN: remelt-opt %s --convert-torch-to-melt | filecheck %s

// CHECK-LABEL: func.func @broadcast_is_a_view
// CHECK-NEXT: %[[WIDE:.*]] = "melt.view"(%arg1) {map = ["d1"]}
// CHECK-NEXT: %[[SUM:.*]] = "melt.elementwise"(%arg0, %[[WIDE]]) {fn = "add"}
// CHECK-NEXT: "melt.place"(%[[SUM]]) {owner = 0 : i64}
func.func @broadcast_is_a_view(%x: !torch.vtensor<[4,6],f32>, %bias: !torch.vtensor<[6],f32>) -> !torch.vtensor<[4,6],f32> {
  %c1 = torch.constant.int 1
  %y = torch.operator "aten.add.Tensor"(%x, %bias, %c1) : (!torch.vtensor<[4,6],f32>, !torch.vtensor<[6],f32>, !torch.int) -> !torch.vtensor<[4,6],f32>
  return %y : !torch.vtensor<[4,6],f32>
}

// CHECK-LABEL: func.func @halves_compute_in_f32
// CHECK: %[[WIDE:.*]] = "melt.cast"(%arg0) : (tensor<4xbf16>) -> tensor<4xf32>
// CHECK: %[[NUMBER:.*]] = "melt.constant"() {{.*}} -> tensor<4xf32>
// CHECK: %[[Y:.*]] = "melt.elementwise"(%[[WIDE]], %[[NUMBER]]) {fn = "mul"}
// CHECK: "melt.cast"(%[[Y]]) : (tensor<4xf32>) -> tensor<4xbf16>
func.func @halves_compute_in_f32(%x: !torch.vtensor<[4],bf16>) -> !torch.vtensor<[4],bf16> {
  %f0_1 = torch.constant.float 0.1
  %y = torch.operator "aten.mul.Tensor"(%x, %f0_1) : (!torch.vtensor<[4],bf16>, !torch.float) -> !torch.vtensor<[4],bf16>
  return %y : !torch.vtensor<[4],bf16>
}

// CHECK-LABEL: func.func @changing_number_is_read_by_the_kernel
// CHECK-NOT: melt.call
// CHECK: "melt.cast"(%arg1) : (tensor<f64>) -> tensor<f32>
// CHECK: {fn = "fma"} : (tensor<4xf32>,
func.func @changing_number_is_read_by_the_kernel(%x: !torch.vtensor<[4],f32>, %rate: !torch.vtensor<[],f64>) -> !torch.vtensor<[4],f32> {
  %alpha = torch.operator "builtins.float"(%rate) : (!torch.vtensor<[],f64>) -> !torch.float
  %y = torch.operator "aten.add.Tensor"(%x, %x, %alpha) : (!torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>, !torch.float) -> !torch.vtensor<[4],f32>
  return %y : !torch.vtensor<[4],f32>
}

// CHECK-LABEL: func.func @copy_is_a_cast_and_a_broadcast
// CHECK-NEXT: %[[CAST:.*]] = "melt.cast"(%arg1) : (tensor<6xi32>) -> tensor<6xf32>
// CHECK-NEXT: %[[WIDE:.*]] = "melt.view"(%[[CAST]]) {map = ["d1"]}
// CHECK-NEXT: "melt.store"(%arg0, %[[WIDE]])
func.func @copy_is_a_cast_and_a_broadcast(%x: !torch.vtensor<[4,6],f32>, %row: !torch.vtensor<[6],si32>) {
  %false = torch.constant.bool false
  %y = torch.operator "aten.copy.default"(%x, %row, %false) : (!torch.vtensor<[4,6],f32>, !torch.vtensor<[6],si32>, !torch.bool) -> !torch.vtensor<[4,6],f32>
  torch.operator "aten.copy_.default"(%x, %y, %false) {writes = [0]} : (!torch.vtensor<[4,6],f32>, !torch.vtensor<[4,6],f32>, !torch.bool) -> ()
  return
}

// CHECK-LABEL: func.func @layer_norm_reads_its_rows_once
// CHECK: "melt.reduce"(%arg0) {axes = [1], kind = "welford"}
// CHECK-NOT: melt.reduce
// CHECK: {fn = "rsqrt"} : (tensor<4x1xf32>)
// CHECK-NOT: melt.reduce
func.func @layer_norm_reads_its_rows_once(%x: !torch.vtensor<[4,6],f32>) -> !torch.vtensor<[4,6],f32> {
  %c6 = torch.constant.int 6
  %l6 = torch.prim.ListConstruct %c6 : (!torch.int) -> !torch.list<int>
  %none = torch.constant.none
  %f0_001 = torch.constant.float 0.001
  %y, %mean, %rstd = torch.operator "aten.native_layer_norm.default"(%x, %l6, %none, %none, %f0_001) : (!torch.vtensor<[4,6],f32>, !torch.list<int>, !torch.none, !torch.none, !torch.float) -> (!torch.vtensor<[4,6],f32>, !torch.vtensor<[4,1],f32>, !torch.vtensor<[4,1],f32>)
  return %y : !torch.vtensor<[4,6],f32>
}

// CHECK-LABEL: func.func @product_of_no_elements_is_a_fill
// CHECK-NEXT: "melt.constant"() {value = 1.000000e+00 : f64} : () -> tensor<6xf32>
// CHECK-NEXT: melt.place
func.func @product_of_no_elements_is_a_fill(%x: !torch.vtensor<[0,6],f32>) -> !torch.vtensor<[6],f32> {
  %c0 = torch.constant.int 0
  %false = torch.constant.bool false
  %none = torch.constant.none
  %y = torch.operator "aten.prod.dim_int"(%x, %c0, %false, %none) : (!torch.vtensor<[0,6],f32>, !torch.int, !torch.bool, !torch.none) -> !torch.vtensor<[6],f32>
  return %y : !torch.vtensor<[6],f32>
}

// CHECK-LABEL: func.func @each_dropout_draws_its_mask
// CHECK-NOT: melt.call
// CHECK: "melt.draw"() {count = 4 : i64
// CHECK: "melt.draw"() {count = 4 : i64
func.func @each_dropout_draws_its_mask(%x: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> {
  %f0_5 = torch.constant.float 0.5
  %true = torch.constant.bool true
  %y, %a = torch.operator "aten.native_dropout.default"(%x, %f0_5, %true) {effects = "random"} : (!torch.vtensor<[4],f32>, !torch.float, !torch.bool) -> (!torch.vtensor<[4],f32>, !torch.vtensor<[4],i1>)
  %z, %b = torch.operator "aten.native_dropout.default"(%y, %f0_5, %true) {effects = "random"} : (!torch.vtensor<[4],f32>, !torch.float, !torch.bool) -> (!torch.vtensor<[4],f32>, !torch.vtensor<[4],i1>)
  return %z : !torch.vtensor<[4],f32>
}

// CHECK-LABEL: func.func @call_gets_the_strides_of_eager
// CHECK: %[[X:.*]] = "melt.place"(%{{.*}}) : (tensor<4x4xf32>) -> tensor<4x4xf32, {strides = [1, 4]}>
// CHECK: "melt.call"(%[[X]]) {args = [{torch.operand = 0 : i64}], kwargs = {k = 2 : i64}, may_fail, target = "demo.top.default"}
func.func @call_gets_the_strides_of_eager(%x: !torch.vtensor<[4,4],f32>) -> !torch.vtensor<[2],f32> {
  %y = torch.operator "aten.sin.default"(%x) {layouts = [{strides = [1, 4]}]} : (!torch.vtensor<[4,4],f32>) -> !torch.vtensor<[4,4],f32>
  %c2 = torch.constant.int 2
  %z = torch.operator "demo.top.default"(%y, %c2) {keywords = ["k"]} : (!torch.vtensor<[4,4],f32>, !torch.int) -> !torch.vtensor<[2],f32>
  return %z : !torch.vtensor<[2],f32>
}

// CHECK-LABEL: func.func @registered_operations_are_read_too
// CHECK-NEXT: "melt.elementwise"(%arg0) {fn = "tanh"}
func.func @registered_operations_are_read_too(%x: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> {
  %y = torch.aten.tanh %x : !torch.vtensor<[4],f32> -> !torch.vtensor<[4],f32>
  return %y : !torch.vtensor<[4],f32>
}
