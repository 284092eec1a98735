// RUN: remelt-opt %s --functionalize | filecheck %s --check-prefixes=CHECK,KEPT
// RUN: remelt-opt %s --functionalize=remove-views=true | filecheck %s --check-prefixes=CHECK,REMOVED

// CHECK-LABEL: func.func @write_reaches_the_base_and_other_views
// KEPT: %[[ROW:.*]] = torch.operator "aten.select.int"(%arg0,
// REMOVED: %[[ROW:.*]] = torch.operator "aten.select_copy.int"(%arg0,
// CHECK: %[[NEW:.*]] = torch.operator "aten.relu.default"(%[[ROW]])
// CHECK-NEXT: %[[ALL:.*]] = torch.operator "aten.select_scatter.default"(%arg0, %[[NEW]],
// CHECK: "aten.copy_.default"(%arg0, %[[ALL]],
// KEPT-NEXT: %[[AGAIN:.*]] = torch.operator "aten.t.default"(%[[ALL]])
// REMOVED-NEXT: %[[AGAIN:.*]] = torch.operator "aten.t_copy.default"(%[[ALL]]) :
// CHECK-NEXT: "aten.sin.default"(%[[AGAIN]])
func.func @write_reaches_the_base_and_other_views(%x: !torch.tensor<[4,6],f32>) -> !torch.tensor<[6,4],f32> {
  %t = torch.operator "aten.t.default"(%x) {aliases = [0], layouts = [{strides = [1, 6]}]} : (!torch.tensor<[4,6],f32>) -> !torch.tensor<[6,4],f32>
  %c0 = torch.constant.int 0
  %c1 = torch.constant.int 1
  %row = torch.operator "aten.select.int"(%x, %c0, %c1) {aliases = [0], layouts = [{offset = 6}]} : (!torch.tensor<[4,6],f32>, !torch.int, !torch.int) -> !torch.tensor<[6],f32>
  %new = torch.operator "aten.relu_.default"(%row) {aliases = [0], writes = [0], pure = "aten.relu.default"} : (!torch.tensor<[6],f32>) -> !torch.tensor<[6],f32>
  %y = torch.operator "aten.sin.default"(%t) : (!torch.tensor<[6,4],f32>) -> !torch.tensor<[6,4],f32>
  return %y : !torch.tensor<[6,4],f32>
}

// CHECK-LABEL: func.func @copy_broadcasts_its_source
// KEPT: %[[WIDE:.*]] = torch.operator "aten.expand.default"(%arg1,
// REMOVED: %[[WIDE:.*]] = torch.operator "aten.expand_copy.default"(%arg1,
// CHECK-NEXT: "aten.copy.default"(%arg0, %[[WIDE]], %false) {layouts = [{strides = [1, 4]}]} {{.*}} -> !torch.vtensor<[4,6],f64>
func.func @copy_broadcasts_its_source(%x: !torch.tensor<[4,6],f64> {melt.layout = {strides = [1, 4]}}, %row: !torch.tensor<[6],si32>) {
  %false = torch.constant.bool false
  %y = torch.operator "aten.copy_.default"(%x, %row, %false) {aliases = [0], writes = [0]} : (!torch.tensor<[4,6],f64>, !torch.tensor<[6],si32>, !torch.bool) -> !torch.tensor<[4,6],f64>
  return
}

// CHECK-LABEL: func.func @part_of_a_split_is_a_slice
// CHECK: "aten.slice_scatter.default"(%arg0, %{{.*}}, %int0, %int4, %int6, %int1)
func.func @part_of_a_split_is_a_slice(%x: !torch.tensor<[6],f32>) {
  %c4 = torch.constant.int 4
  %c0 = torch.constant.int 0
  %a, %b = torch.operator "aten.split.Tensor"(%x, %c4, %c0) {aliases = [0, 0], layouts = [{}, {offset = 4}]} : (!torch.tensor<[6],f32>, !torch.int, !torch.int) -> (!torch.tensor<[4],f32>, !torch.tensor<[2],f32>)
  %y = torch.operator "aten.relu_.default"(%b) {aliases = [0], writes = [0], pure = "aten.relu.default"} : (!torch.tensor<[2],f32>) -> !torch.tensor<[2],f32>
  return
}

// CHECK-LABEL: func.func @windows_are_written_by_address
// CHECK: %[[NEW:.*]] = torch.operator "aten.relu.default"
// CHECK: %[[STRIDES:.*]] = torch.prim.ListConstruct %int3, %int1
// CHECK: "aten.as_strided_scatter.default"(%arg0, %[[NEW]], %{{.*}}, %[[STRIDES]], %int0)
func.func @windows_are_written_by_address(%x: !torch.tensor<[6],f32>) {
  %c0 = torch.constant.int 0
  %c2 = torch.constant.int 2
  %c3 = torch.constant.int 3
  %u = torch.operator "aten.unfold.default"(%x, %c0, %c2, %c3) {aliases = [0], layouts = [{strides = [3, 1]}]} : (!torch.tensor<[6],f32>, !torch.int, !torch.int, !torch.int) -> !torch.tensor<[2,2],f32>
  %y = torch.operator "aten.relu_.default"(%u) {aliases = [0], writes = [0], pure = "aten.relu.default"} : (!torch.tensor<[2,2],f32>) -> !torch.tensor<[2,2],f32>
  return
}

// CHECK-LABEL: func.func @metadata_mutation_is_a_view
// KEPT: "aten.t.default"
// REMOVED: "aten.t_copy.default"
// CHECK-NOT: aten.copy_
func.func @metadata_mutation_is_a_view(%x: !torch.tensor<[4,6],f32>) -> !torch.tensor<[6,4],f32> {
  %y = torch.operator "aten.sin.default"(%x) : (!torch.tensor<[4,6],f32>) -> !torch.tensor<[4,6],f32>
  %t = torch.operator "aten.t_.default"(%y) {aliases = [0], layouts = [{strides = [1, 6]}]} : (!torch.tensor<[4,6],f32>) -> !torch.tensor<[6,4],f32>
  return %t : !torch.tensor<[6,4],f32>
}

// CHECK-LABEL: func.func @results_share_memory
// CHECK: %[[Y:.*]] = torch.operator "aten.sin.default"
// CHECK: %[[ROW:.*]] = torch.operator "remelt.alias"(%[[Y]]) {aliases = [0], layouts = [{offset = 6 : i64}]}
// CHECK-NEXT: return %[[Y]], %[[ROW]]
func.func @results_share_memory(%x: !torch.tensor<[4,6],f32>) -> (!torch.tensor<[4,6],f32>, !torch.tensor<[6],f32>) {
  %y = torch.operator "aten.sin.default"(%x) : (!torch.tensor<[4,6],f32>) -> !torch.tensor<[4,6],f32>
  %c0 = torch.constant.int 0
  %c1 = torch.constant.int 1
  %row = torch.operator "aten.select.int"(%y, %c0, %c1) {aliases = [0], layouts = [{offset = 6}]} : (!torch.tensor<[4,6],f32>, !torch.int, !torch.int) -> !torch.tensor<[6],f32>
  return %y, %row : !torch.tensor<[4,6],f32>, !torch.tensor<[6],f32>
}
