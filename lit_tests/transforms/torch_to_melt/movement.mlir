// RUN: remelt-opt %s --convert-torch-to-melt | filecheck %s

// CHECK-LABEL: func.func @views_compose
// CHECK-NEXT: "melt.view"(%arg0) {map = ["s0 - 1", "d0*2 + 1"]}
func.func @views_compose(%x: !torch.vtensor<[?,6],f32> {melt.layout = {sizes = ["s0", 6]}}) -> !torch.vtensor<[3],f32> attributes {melt.hints = {s0 = 4}} {
  %c0 = torch.constant.int 0
  %cm1 = torch.constant.int -1
  %row = torch.operator "aten.select_copy.int"(%x, %c0, %cm1) : (!torch.vtensor<[?,6],f32>, !torch.int, !torch.int) -> !torch.vtensor<[6],f32>
  %c1 = torch.constant.int 1
  %c6 = torch.constant.int 6
  %c2 = torch.constant.int 2
  %odd = torch.operator "aten.slice_copy.Tensor"(%row, %c0, %c1, %c6, %c2) : (!torch.vtensor<[6],f32>, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.vtensor<[3],f32>
  return %odd : !torch.vtensor<[3],f32>
}

// CHECK-LABEL: func.func @position_from_data_is_checked
// CHECK: "melt.gather"(%arg0, %{{.*}}) {map = ["i0", "d0"], may_fail}
func.func @position_from_data_is_checked(%x: !torch.vtensor<[4,6],f32>, %at: !torch.vtensor<[],si64>) -> !torch.vtensor<[6],f32> {
  %i = torch.operator "aten._local_scalar_dense.default"(%at) {layouts = [{expr = "u0"}], reveals} : (!torch.vtensor<[],si64>) -> !torch.int
  %c0 = torch.constant.int 0
  %row = torch.operator "aten.select_copy.int"(%x, %c0, %i) : (!torch.vtensor<[4,6],f32>, !torch.int, !torch.int) -> !torch.vtensor<[6],f32>
  return %row : !torch.vtensor<[6],f32>
}

// CHECK-LABEL: func.func @addresses_become_indices
// CHECK-NEXT: "melt.scatter"(%arg0, %arg1) {combine = "set", map = ["d0", "d0 + 2"]}
func.func @addresses_become_indices(%x: !torch.vtensor<[4,6],f32> {melt.layout = {strides = [15, 2]}}, %y: !torch.vtensor<[3],f32>) -> !torch.vtensor<[4,6],f32> {
  %c3 = torch.constant.int 3
  %l3 = torch.prim.ListConstruct %c3 : (!torch.int) -> !torch.list<int>
  %c17 = torch.constant.int 17
  %l17 = torch.prim.ListConstruct %c17 : (!torch.int) -> !torch.list<int>
  %c4 = torch.constant.int 4
  %z = torch.operator "aten.as_strided_scatter.default"(%x, %y, %l3, %l17, %c4) : (!torch.vtensor<[4,6],f32>, !torch.vtensor<[3],f32>, !torch.list<int>, !torch.list<int>, !torch.int) -> !torch.vtensor<[4,6],f32>
  return %z : !torch.vtensor<[4,6],f32>
}

// CHECK-LABEL: func.func @nested_write_touches_one_row
// CHECK-NEXT: %[[NEW:.*]] = "melt.scatter"(%arg0, %arg1) {combine = "set", map = [1, 7, "d0"]}
// CHECK-NEXT: "melt.store"(%arg0, %[[NEW]])
func.func @nested_write_touches_one_row(%cache: !torch.vtensor<[2,50,4],f32>, %row: !torch.vtensor<[4],f32>) {
  %c0 = torch.constant.int 0
  %c1 = torch.constant.int 1
  %layer = torch.operator "aten.select_copy.int"(%cache, %c0, %c1) : (!torch.vtensor<[2,50,4],f32>, !torch.int, !torch.int) -> !torch.vtensor<[50,4],f32>
  %c7 = torch.constant.int 7
  %inner = torch.operator "aten.select_scatter.default"(%layer, %row, %c0, %c7) : (!torch.vtensor<[50,4],f32>, !torch.vtensor<[4],f32>, !torch.int, !torch.int) -> !torch.vtensor<[50,4],f32>
  %outer = torch.operator "aten.select_scatter.default"(%cache, %inner, %c0, %c1) : (!torch.vtensor<[2,50,4],f32>, !torch.vtensor<[50,4],f32>, !torch.int, !torch.int) -> !torch.vtensor<[2,50,4],f32>
  %false = torch.constant.bool false
  torch.operator "aten.copy_.default"(%cache, %outer, %false) {writes = [0]} : (!torch.vtensor<[2,50,4],f32>, !torch.vtensor<[2,50,4],f32>, !torch.bool) -> ()
  return
}

// CHECK-LABEL: func.func @embedding_and_its_gradient
// CHECK: %[[TOKENS:.*]] = "melt.view"(%arg1) {map = ["d0"]} : (tensor<3xi64>) -> tensor<3x6xi64>
// CHECK: %[[ROWS:.*]] = "melt.gather"(%arg0, %[[TOKENS]]) {map = ["i0", "d1"], may_fail}
// CHECK: "melt.scatter"(%{{.*}}, %[[ROWS]], %[[TOKENS]]) {combine = "add", map = ["i0", "d1"], may_fail}
func.func @embedding_and_its_gradient(%table: !torch.vtensor<[9,6],f32>, %tokens: !torch.vtensor<[3],si64>) -> !torch.vtensor<[9,6],f32> {
  %cm1 = torch.constant.int -1
  %false = torch.constant.bool false
  %rows = torch.operator "aten.embedding.default"(%table, %tokens, %cm1, %false, %false) : (!torch.vtensor<[9,6],f32>, !torch.vtensor<[3],si64>, !torch.int, !torch.bool, !torch.bool) -> !torch.vtensor<[3,6],f32>
  %c9 = torch.constant.int 9
  %grad = torch.operator "aten.embedding_dense_backward.default"(%rows, %tokens, %c9, %cm1, %false) : (!torch.vtensor<[3,6],f32>, !torch.vtensor<[3],si64>, !torch.int, !torch.int, !torch.bool) -> !torch.vtensor<[9,6],f32>
  return %grad : !torch.vtensor<[9,6],f32>
}

// CHECK-LABEL: func.func @likelihood_picks_one_element_of_each_row
// CHECK-NOT: -> tensor<3x9x
// CHECK: "melt.gather"(%arg0, %{{.*}}) {map = ["d0", "i0"], may_fail} {{.*}} -> tensor<3x1xf32>
// CHECK-NOT: -> tensor<3x9x
func.func @likelihood_picks_one_element_of_each_row(%x: !torch.vtensor<[3,9],f32>, %target: !torch.vtensor<[3],si64>) -> !torch.vtensor<[],f32> {
  %none = torch.constant.none
  %c1 = torch.constant.int 1
  %cm100 = torch.constant.int -100
  %loss, %count = torch.operator "aten.nll_loss_forward.default"(%x, %target, %none, %c1, %cm100) : (!torch.vtensor<[3,9],f32>, !torch.vtensor<[3],si64>, !torch.none, !torch.int, !torch.int) -> (!torch.vtensor<[],f32>, !torch.vtensor<[],f32>)
  return %loss : !torch.vtensor<[],f32>
}

// CHECK-LABEL: func.func @pad_and_cat
// CHECK: %[[PADDED:.*]] = "melt.pad"(%arg0) {map = ["d0 - 2"], value = 1.500000e+00 : f64}
// CHECK: "melt.concat"(%[[PADDED]], %arg0) {axis = 0 : i64}
func.func @pad_and_cat(%x: !torch.vtensor<[4],f32>, %nothing: !torch.vtensor<[0],f32>) -> !torch.vtensor<[11],f32> {
  %c2 = torch.constant.int 2
  %c1 = torch.constant.int 1
  %l2_1 = torch.prim.ListConstruct %c2, %c1 : (!torch.int, !torch.int) -> !torch.list<int>
  %f1_5 = torch.constant.float 1.5
  %y = torch.operator "aten.constant_pad_nd.default"(%x, %l2_1, %f1_5) : (!torch.vtensor<[4],f32>, !torch.list<int>, !torch.float) -> !torch.vtensor<[7],f32>
  %ly_nothing_x = torch.prim.ListConstruct %y, %nothing, %x : (!torch.vtensor<[7],f32>, !torch.vtensor<[0],f32>, !torch.vtensor<[4],f32>) -> !torch.list<any>
  %c0 = torch.constant.int 0
  %z = torch.operator "aten.cat.default"(%ly_nothing_x, %c0) : (!torch.list<any>, !torch.int) -> !torch.vtensor<[11],f32>
  return %z : !torch.vtensor<[11],f32>
}

// CHECK-LABEL: func.func @pooling_is_shifted_reads
// CHECK-DAG: "melt.view"(%arg0) {map = ["d0", 0, "d2*2"]}
// CHECK-DAG: "melt.view"(%arg0) {map = ["d0", 1, "d2*2 + 1"]}
// CHECK-NOT: melt.call
func.func @pooling_is_shifted_reads(%x: !torch.vtensor<[3,2,6],f32>) -> !torch.vtensor<[3,1,3],f32> {
  %c2 = torch.constant.int 2
  %l2_2 = torch.prim.ListConstruct %c2, %c2 : (!torch.int, !torch.int) -> !torch.list<int>
  %c0 = torch.constant.int 0
  %l0_0 = torch.prim.ListConstruct %c0, %c0 : (!torch.int, !torch.int) -> !torch.list<int>
  %false = torch.constant.bool false
  %true = torch.constant.bool true
  %none = torch.constant.none
  %y = torch.operator "aten.avg_pool2d.default"(%x, %l2_2, %l2_2, %l0_0, %false, %true, %none) : (!torch.vtensor<[3,2,6],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.bool, !torch.none) -> !torch.vtensor<[3,1,3],f32>
  return %y : !torch.vtensor<[3,1,3],f32>
}

// CHECK-LABEL: func.func @equal_results_get_memory_of_their_own
// CHECK-NEXT: "melt.place"(%arg0) {owner = 0 : i64}
// CHECK-NEXT: "melt.place"(%arg0) {owner = 1 : i64}
func.func @equal_results_get_memory_of_their_own(%x: !torch.vtensor<[4],f32>) -> (!torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>) {
  %c1 = torch.constant.int 1
  %y = torch.operator "aten.mul.Tensor"(%x, %c1) : (!torch.vtensor<[4],f32>, !torch.int) -> !torch.vtensor<[4],f32>
  %none = torch.constant.none
  %z = torch.operator "aten.clone.default"(%x, %none) : (!torch.vtensor<[4],f32>, !torch.none) -> !torch.vtensor<[4],f32>
  return %y, %z : !torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>
}
