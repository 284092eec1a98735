// RUN: remelt-opt %s --number-collectives | filecheck %s

!t = !torch.vtensor<[4],f32>

// CHECK-LABEL: func.func @needs_name_only_the_nearest
// CHECK: %[[A:.*]] = torch.operator "remelt.collective"(%arg0) {{.*}}needs = [], number = 0
// CHECK-NEXT: %[[B:.*]] = torch.operator "remelt.collective"(%[[A]]) {{.*}}needs = [0], number = 1
// CHECK: torch.operator "remelt.collective"({{.*}}needs = [1], number = 2
// CHECK: torch.operator "remelt.collective"(%arg0) {{.*}}needs = [], number = 3
// CHECK: "custom.op.default"(%arg0) {effects = "ordered"}
// CHECK: torch.operator "remelt.collective"(%arg0) {{.*}}needs = [2, 3], number = 4
func.func @needs_name_only_the_nearest(%x: !t) {
  %sum = torch.constant.str "sum"
  %group = torch.constant.str "0"
  %0 = torch.operator "_c10d_functional.all_reduce.default"(%x, %sum, %group) : (!t, !torch.str, !torch.str) -> !t
  %a = torch.operator "_c10d_functional.wait_tensor.default"(%0) : (!t) -> !t
  %b = torch.operator "_c10d_functional.all_reduce.default"(%a, %sum, %group) : (!t, !torch.str, !torch.str) -> !t
  %both = torch.operator "aten.mul.Tensor"(%a, %b) : (!t, !t) -> !t
  %c = torch.operator "_c10d_functional.all_reduce.default"(%both, %sum, %group) : (!t, !torch.str, !torch.str) -> !t
  %d = torch.operator "_c10d_functional.all_reduce.default"(%x, %sum, %group) : (!t, !torch.str, !torch.str) -> !t
  %e = torch.operator "custom.op.default"(%x) : (!t) -> !t
  %f = torch.operator "_c10d_functional.all_reduce.default"(%x, %sum, %group) : (!t, !torch.str, !torch.str) -> !t
  return
}

// CHECK-LABEL: func.func @a_checkpoint_repeats_it
// CHECK: "remelt.collective"(%arg0) {{.*}}number = 0
// CHECK: %[[Y:.*]] = torch.operator "aten.sin.default"
// CHECK: %[[EARLY:.*]] = torch.operator "aten.add.Tensor"(%arg1, %[[Y]])
// CHECK: %[[AGAIN:.*]] = torch.operator "remelt.collective"(%arg0) {{.*}}number = 1{{.*}}phase = "backward"
// CHECK: %[[SIN:.*]] = torch.operator "aten.sin.default"(%[[AGAIN]])
// CHECK: "aten.mul.Tensor"(%[[EARLY]], %[[SIN]])
func.func @a_checkpoint_repeats_it(%x: !t, %tangent: !t) -> (!t, !t) attributes {melt.forward_inputs = 1, melt.forward_outputs = 1} {
  %sum = torch.constant.str "sum"
  %group = torch.constant.str "0"
  %a = torch.operator "_c10d_functional.all_reduce.default"(%x, %sum, %group) {recompute = "must"} : (!t, !torch.str, !torch.str) -> !t
  %y = torch.operator "aten.sin.default"(%a) {recompute = "must"} : (!t) -> !t
  %early = torch.operator "aten.add.Tensor"(%tangent, %y) : (!t, !t) -> !t
  torch.operator "remelt.recompute"(%a) {effects = "ordered", phase = "backward"} : (!t) -> ()
  %gradient = torch.operator "aten.mul.Tensor"(%early, %y) : (!t, !t) -> !t
  return %y, %gradient : !t, !t
}
