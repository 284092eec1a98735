// RUN: sed 's/{TARGET}/{melt.target = "cpu:znver3", melt.vector_bits = 256}/' %s > %t.mlir
// RUN: remelt-opt %t.mlir --plan-products | filecheck %s
// RUN: remelt-opt %t.mlir --pass-pipeline='plan-products{library=true}' | filecheck %s --check-prefix=LIBRARY

!m = tensor<512x512xf32>
!h = tensor<512x512xbf16>

// CHECK-LABEL: func.func @factors_and_the_addend_become_pointwise_work
// CHECK: %[[P:.*]] = "melt.contract"(%arg0, %arg1) {chain = {{[0-9]+}} : i64}
// CHECK: %[[SCALED:.*]] = "melt.elementwise"(%[[P]], {{.*}} {fn = "mul"}
// CHECK: "melt.elementwise"(%[[SCALED]], {{.*}} {fn = "add"}
// LIBRARY-LABEL: func.func @factors_and_the_addend_become_pointwise_work
// LIBRARY: "melt.call"{{.*}} kwargs = {alpha = 2 : i64}, reason = "it was asked for", target = "aten.addmm.default"}
// LIBRARY-NOT: melt.contract
func.func @factors_and_the_addend_become_pointwise_work(%x: !m, %w: !m, %bias: tensor<512xf32>) -> !m attributes {TARGET} {
  %y = "melt.contract"(%x, %w, %bias) {alpha = 2} : (!m, !m, tensor<512xf32>) -> !m
  return %y : !m
}

// CHECK-LABEL: func.func @halves_are_rounded_once_after_the_addend
// CHECK: "melt.contract"{{.*}} -> tensor<512x512xf32>
// CHECK: %[[SUM:.*]] = "melt.elementwise"{{.*}} {fn = "add"}
// CHECK-NEXT: "melt.cast"(%[[SUM]]) {{.*}} -> tensor<512x512xbf16>
func.func @halves_are_rounded_once_after_the_addend(%x: !h) -> !h attributes {TARGET} {
  %y = "melt.contract"(%x, %x, %x) : (!h, !h, !h) -> !h
  return %y : !h
}

// CHECK-LABEL: func.func @a_matrix_times_a_column_is_a_dot_product_that_gives_a_row
// CHECK: "melt.contract"{{.*}}, dot} {{.*}} -> tensor<1x512xf32>
func.func @a_matrix_times_a_column_is_a_dot_product_that_gives_a_row(%x: !m, %v: tensor<512x1xf32>) -> tensor<512x1xf32> attributes {TARGET} {
  %y = "melt.contract"(%x, %v) : (!m, tensor<512x1xf32>) -> tensor<512x1xf32>
  return %y : tensor<512x1xf32>
}

// CHECK-LABEL: func.func @a_long_inner_axis_is_split
// CHECK-NEXT: %[[PARTS:.*]] = "melt.contract"{{.*}}, partial} {{.*}} -> tensor<{{[0-9]+}}x64x64xf32>
// CHECK-NEXT: "melt.reduce"(%[[PARTS]]) {axes = [0], kind = "sum"}
func.func @a_long_inner_axis_is_split(%a: tensor<64x65536xf32>, %b: tensor<65536x64xf32>) -> tensor<64x64xf32> attributes {TARGET} {
  %y = "melt.contract"(%a, %b) : (tensor<64x65536xf32>, tensor<65536x64xf32>) -> tensor<64x64xf32>
  return %y : tensor<64x64xf32>
}

// CHECK-LABEL: func.func @a_planned_product_stays
// CHECK-NEXT: "melt.contract"(%arg0, %arg0) {chain = 48 : i64}
// LIBRARY-LABEL: func.func @a_planned_product_stays
// LIBRARY-NEXT: "melt.contract"(%arg0, %arg0) {chain = 48 : i64}
func.func @a_planned_product_stays(%x: !m) -> !m attributes {TARGET} {
  %y = "melt.contract"(%x, %x) {chain = 48} : (!m, !m) -> !m
  return %y : !m
}

// CHECK-LABEL: func.func @a_gpu_has_one_batch_axis_in_its_library
// CHECK: "melt.call"{{.*}} reason = "a GPU's library is faster", target = "aten.bmm.default"} {{.*}} -> tensor<6x8x8xf32>
func.func @a_gpu_has_one_batch_axis_in_its_library(%x: tensor<2x3x8x8xf32>) -> tensor<2x3x8x8xf32> attributes {melt.target = "cuda:sm_90"} {
  %y = "melt.contract"(%x, %x) : (tensor<2x3x8x8xf32>, tensor<2x3x8x8xf32>) -> tensor<2x3x8x8xf32>
  return %y : tensor<2x3x8x8xf32>
}

// One row does not fill the units, and they take no f32.
// CHECK-LABEL: func.func @matrix_units_are_the_librarys
// CHECK: "melt.call"{{.*}} reason = "the library has this processor's matrix units for bf16", target = "aten.mm.default"}
// CHECK: "melt.contract"(%arg1, %arg0)
// CHECK: "melt.contract"(%arg2, %arg2)
func.func @matrix_units_are_the_librarys(%w: !h, %row: tensor<1x512xbf16>, %x: !m) -> (!h, tensor<1x512xbf16>, !m)
    attributes {melt.target = "cpu:sapphirerapids", melt.vector_bits = 512} {
  %a = "melt.contract"(%w, %w) : (!h, !h) -> !h
  %b = "melt.contract"(%row, %w) : (tensor<1x512xbf16>, !h) -> tensor<1x512xbf16>
  %c = "melt.contract"(%x, %x) : (!m, !m) -> !m
  return %a, %b, %c : !h, tensor<1x512xbf16>, !m
}
