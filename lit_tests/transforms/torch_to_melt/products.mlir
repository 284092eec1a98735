// RUN: remelt-opt %s --convert-torch-to-melt | filecheck %s

!x = !torch.vtensor<[4,8],f32>
!w = !torch.vtensor<[8,6],f32>
!y = !torch.vtensor<[4,6],f32>
!bias = !torch.vtensor<[6],f32>

// CHECK-LABEL: func.func @addmm_stays_whole
// CHECK: "melt.contract"(%arg1, %arg2, %arg0) {alpha = 3 : i64, beta = 2 : i64}
func.func @addmm_stays_whole(%bias: !bias, %x: !x, %w: !w) -> !y {
  %beta = torch.constant.int 2
  %alpha = torch.constant.int 3
  %y = torch.operator "aten.addmm.default"(%bias, %x, %w, %beta, %alpha) : (!bias, !x, !w, !torch.int, !torch.int) -> !y
  return %y : !y
}

// CHECK-LABEL: func.func @beta_0_drops_the_addend
// CHECK: "melt.contract"(%arg1, %arg2) :
func.func @beta_0_drops_the_addend(%bias: !bias, %x: !x, %w: !w) -> !y {
  %beta = torch.constant.int 0
  %alpha = torch.constant.int 1
  %y = torch.operator "aten.addmm.default"(%bias, %x, %w, %beta, %alpha) : (!bias, !x, !w, !torch.int, !torch.int) -> !y
  return %y : !y
}

// CHECK-LABEL: func.func @a_vector_is_a_column
// CHECK: "melt.contract"{{.*}} (tensor<4x8xf32>, tensor<8x1xf32>) -> tensor<4x1xf32>
func.func @a_vector_is_a_column(%x: !x, %v: !torch.vtensor<[8],f32>) -> !torch.vtensor<[4],f32> {
  %y = torch.operator "aten.mv.default"(%x, %v) : (!x, !torch.vtensor<[8],f32>) -> !torch.vtensor<[4],f32>
  return %y : !torch.vtensor<[4],f32>
}

// CHECK-LABEL: func.func @bytes_sum_in_i32
// CHECK: "melt.contract"(%arg0, %arg0) {{.*}} -> tensor<8x8xi32>
func.func @bytes_sum_in_i32(%x: !torch.vtensor<[8,8],si8>) -> !torch.vtensor<[8,8],si32> {
  %y = torch.operator "aten._int_mm.default"(%x, %x) : (!torch.vtensor<[8,8],si8>, !torch.vtensor<[8,8],si8>) -> !torch.vtensor<[8,8],si32>
  return %y : !torch.vtensor<[8,8],si32>
}

// CHECK-LABEL: func.func @no_terms_give_zeros
// CHECK-NEXT: "melt.constant"() {value = 0.0
// CHECK-NOT: melt.contract
func.func @no_terms_give_zeros(%x: !torch.vtensor<[4,0],f32>, %w: !torch.vtensor<[0,6],f32>) -> !y {
  %y = torch.operator "aten.mm.default"(%x, %w) : (!torch.vtensor<[4,0],f32>, !torch.vtensor<[0,6],f32>) -> !y
  return %y : !y
}
