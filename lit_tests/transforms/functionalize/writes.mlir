// RUN: remelt-opt %s --functionalize | filecheck %s
// RUN: remelt-opt %s --functionalize | remelt-opt --convert-torch-to-melt | filecheck %s --check-prefix=MELT

// The printed result passes the verifier that conversion starts with.
// MELT-LABEL: func.func @argument_is_written_back_at_each_write
// MELT: "melt.store"
// MELT-NEXT: return
// MELT-LABEL: func.func @each_phase_writes_back

// CHECK-LABEL: func.func @write_to_an_intermediate_leaves_no_write
// CHECK: %[[SIN:.*]] = torch.operator "aten.sin.default"
// CHECK-NEXT: %[[RELU:.*]] = torch.operator "aten.relu.default"(%[[SIN]])
// CHECK-NEXT: return %[[RELU]] : !torch.vtensor<[4],f32>
func.func @write_to_an_intermediate_leaves_no_write(%x: !torch.tensor<[4],f32>) -> !torch.tensor<[4],f32> {
  %y = torch.operator "aten.sin.default"(%x) : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  %z = torch.operator "aten.relu_.default"(%y) {aliases = [0], writes = [0], pure = "aten.relu.default"} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return %y : !torch.tensor<[4],f32>
}

// CHECK-LABEL: func.func @argument_is_written_back_at_each_write
// CHECK: %[[A:.*]] = torch.operator "aten.relu.default"(%arg0)
// CHECK: "aten.copy_.default"(%arg0, %[[A]], %{{.*}}) {writes = [0]}
// CHECK-NEXT: %[[B:.*]] = torch.operator "aten.sin.default"(%[[A]])
// CHECK-NEXT: "aten.copy_.default"(%arg0, %[[B]], %{{.*}}) {writes = [0]}
// CHECK-NEXT: return %arg0
func.func @argument_is_written_back_at_each_write(%x: !torch.tensor<[4],f32>) -> !torch.tensor<[4],f32> {
  %y = torch.operator "aten.relu_.default"(%x) {aliases = [0], writes = [0], pure = "aten.relu.default"} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  %z = torch.operator "aten.sin_.default"(%y) {aliases = [0], writes = [0], pure = "aten.sin.default"} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return %z : !torch.tensor<[4],f32>
}

// CHECK-LABEL: func.func @each_phase_writes_back
// CHECK: %[[A:.*]] = torch.operator "aten.relu.default"(%arg0)
// CHECK: "aten.copy_.default"(%arg0, %[[A]], %{{.*}}) {phase = "forward"
// CHECK: %[[B:.*]] = torch.operator "aten.sin.default"(%[[A]])
// CHECK: "aten.copy_.default"(%arg0, %[[B]], %{{.*}}) {phase = "backward"
func.func @each_phase_writes_back(%x: !torch.tensor<[4],f32>) {
  %y = torch.operator "aten.relu_.default"(%x) {aliases = [0], writes = [0], phase = "forward", pure = "aten.relu.default"} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  %z = torch.operator "aten.sin_.default"(%x) {aliases = [0], writes = [0], phase = "backward", pure = "aten.sin.default"} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// CHECK-LABEL: func.func @out_is_not_read
// CHECK: %[[NEW:.*]] = torch.operator "aten.sin.default"(%arg0) :
// CHECK: "aten.copy_.default"(%arg1, %[[NEW]],
func.func @out_is_not_read(%x: !torch.tensor<[4],f32>, %out: !torch.tensor<[4],f32>) {
  %y = torch.operator "aten.sin.out"(%x, %out) {aliases = [1], keywords = ["out"], pure = "aten.sin.default", writes = [1]} : (!torch.tensor<[4],f32>, !torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// CHECK-LABEL: func.func @wider_arithmetic_is_rounded
// CHECK: %[[WIDE:.*]] = torch.operator "aten.mul.Tensor"(%arg0, %arg1) {{.*}} -> !torch.vtensor<[4],f64>
// CHECK: "prims.convert_element_type.default"(%[[WIDE]], {{.*}} -> !torch.vtensor<[4],f32>
func.func @wider_arithmetic_is_rounded(%x: !torch.tensor<[4],f32>, %y: !torch.tensor<[4],f64>) {
  %z = torch.operator "aten.mul_.Tensor"(%x, %y) {aliases = [0], writes = [0], pure = "aten.mul.Tensor", pure_type = "f64"} : (!torch.tensor<[4],f32>, !torch.tensor<[4],f64>) -> !torch.tensor<[4],f32>
  return
}

// CHECK-LABEL: func.func @custom_operator_updates_a_copy
// CHECK: %[[NEW:.*]] = torch.operator "demo.bump.default"(%arg0) {effects = "ordered", updates = [0]}
// CHECK: "aten.sin.default"(%[[NEW]])
func.func @custom_operator_updates_a_copy(%x: !torch.tensor<[4],f32>) -> !torch.tensor<[4],f32> {
  torch.operator "demo.bump.default"(%x) {effects = "ordered", writes = [0]} : (!torch.tensor<[4],f32>) -> ()
  %y = torch.operator "aten.sin.default"(%x) : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return %y : !torch.tensor<[4],f32>
}

// CHECK-LABEL: func.func @foreach_stays_whole
// CHECK: %{{.*}}:2 = torch.operator "aten._foreach_sin_.default"
func.func @foreach_stays_whole(%x: !torch.tensor<[4],f32>, %y: !torch.tensor<[4],f32>) {
  %lx_y = torch.prim.ListConstruct %x, %y : (!torch.tensor<[4],f32>, !torch.tensor<[4],f32>) -> !torch.list<any>
  torch.operator "aten._foreach_sin_.default"(%lx_y) {writes = [0]} : (!torch.list<any>) -> ()
  return
}

// CHECK-LABEL: func.func @foreach_on_one_tensor_runs_in_steps
// CHECK: %[[ONCE:.*]] = torch.operator "aten._foreach_sin_.default"
// CHECK-NEXT: %[[LIST:.*]] = torch.prim.ListConstruct %[[ONCE]] :
// CHECK-NEXT: "aten._foreach_sin_.default"(%[[LIST]])
func.func @foreach_on_one_tensor_runs_in_steps(%x: !torch.tensor<[4],f32>) {
  %lx_x = torch.prim.ListConstruct %x, %x : (!torch.tensor<[4],f32>, !torch.tensor<[4],f32>) -> !torch.list<any>
  torch.operator "aten._foreach_sin_.default"(%lx_x) {writes = [0]} : (!torch.list<any>) -> ()
  return
}

// CHECK-LABEL: func.func @partial_overlap_raises_when_run
// CHECK: "aten._assert_scalar.default"(%int0{{.*}}, %{{.*}}) {effects = "ordered"}
func.func @partial_overlap_raises_when_run(%x: !torch.tensor<[4],f32>) {
  %c0 = torch.constant.int 0
  %c3 = torch.constant.int 3
  %c1 = torch.constant.int 1
  %low = torch.operator "aten.slice.Tensor"(%x, %c0, %c0, %c3, %c1) {aliases = [0]} : (!torch.tensor<[4],f32>, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.tensor<[3],f32>
  %c4 = torch.constant.int 4
  %high = torch.operator "aten.slice.Tensor"(%x, %c0, %c1, %c4, %c1) {aliases = [0], layouts = [{offset = 1}]} : (!torch.tensor<[4],f32>, !torch.int, !torch.int, !torch.int, !torch.int) -> !torch.tensor<[3],f32>
  %false = torch.constant.bool false
  %y = torch.operator "aten.copy_.default"(%low, %high, %false) {aliases = [0], writes = [0]} : (!torch.tensor<[3],f32>, !torch.tensor<[3],f32>, !torch.bool) -> !torch.tensor<[3],f32>
  return
}
