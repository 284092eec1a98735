// RUN: remelt-opt %s --partition --split-input-file --verify-diagnostics | filecheck %s

!m = tensor<64x128xf32>
!mask = tensor<64x128xi1>

// CHECK-LABEL: func.func @cheap_forward
// CHECK: return %{{.*}}, %arg0 :
// CHECK-LABEL: func.func @cheap_backward
// CHECK-NEXT: "melt.elementwise"(%arg0) {fn = "neg"}
func.func @cheap(%x: !m, %g: !m) -> (!m, !m) attributes {melt.forward_inputs = 1, melt.forward_outputs = 1} {
  %a = "melt.elementwise"(%x) {fn = "neg"} : (!m) -> !m
  %y = "melt.elementwise"(%a, %a) {fn = "mul"} : (!m, !m) -> !m
  %dx = "melt.elementwise"(%g, %a) {fn = "mul"} : (!m, !m) -> !m
  return %y, %dx : !m, !m
}

// CHECK-LABEL: func.func @unknown_forward
// CHECK-SAME: melt.reasons = ["we do not know its operator"]
// CHECK-LABEL: func.func @unknown_backward
// CHECK-NOT: melt.call
// CHECK: return
func.func @unknown(%x: !m, %g: !m) -> (!m, !m) attributes {melt.forward_inputs = 1, melt.forward_outputs = 1} {
  %a = "melt.call"(%x) {target = "my.op.default", args = [{torch.operand = 0}], recompute = "must"} : (!m) -> !m
  %dx = "melt.elementwise"(%g, %a) {fn = "mul"} : (!m, !m) -> !m
  return %a, %dx : !m, !m
}

// CHECK-LABEL: func.func @mask_forward
// CHECK: "melt.pack_bits"{{.*}} -> tensor<1024xui8>
// CHECK-LABEL: func.func @mask_backward(%arg0: tensor<1024xui8>, %arg1: tensor<64x128xf32>)
// CHECK: "melt.unpack_bits"(%arg0)
func.func @mask(%x: !m, %y: !m, %g: !m) -> (!m, !m) attributes {melt.forward_inputs = 2, melt.forward_outputs = 1} {
  %zero = "melt.constant"() {value = 0.0} : () -> !m
  %is = "melt.elementwise"(%x, %y) {fn = "gt"} : (!m, !m) -> !mask
  %out = "melt.elementwise"(%is, %x, %y) {fn = "where"} : (!mask, !m, !m) -> !m
  %dx = "melt.elementwise"(%is, %g, %zero) {fn = "where"} : (!mask, !m, !m) -> !m
  return %out, %dx : !m, !m
}

// CHECK-LABEL: func.func @exposed_forward
// CHECK: %[[KEPT:.*]] = "melt.call"(%arg0) {{.*}}target = "remelt.snapshot"
// CHECK: return %{{.*}}, %[[KEPT]] :
func.func @exposed(%x: !m, %g: !m) -> (!m, !m) attributes {melt.forward_inputs = 1, melt.forward_outputs = 1, melt.forward_exposed_arguments = [0]} {
  %y = "melt.elementwise"(%x, %x) {fn = "add"} : (!m, !m) -> !m
  %out = "melt.elementwise"(%y) {fn = "sin"} : (!m) -> !m
  %dx = "melt.elementwise"(%g, %y) {fn = "mul"} : (!m, !m) -> !m
  return %out, %dx : !m, !m
}

// The gradient depends on %x, though a mask is all that the backward reads, and not on %z.
// CHECK-LABEL: func.func @replayed_forward
// CHECK-SAME: melt.replay_needs = [0]
// CHECK: return %{{.*}}, %arg0 :
func.func @replayed(%x: !m, %z: !m, %g: !m) -> (!m, !m) attributes {melt.forward_inputs = 2, melt.forward_outputs = 1, melt.forward_replays} {
  %zero = "melt.constant"() {value = 0.0} : () -> !m
  %is = "melt.elementwise"(%x, %zero) {fn = "gt"} : (!m, !m) -> !mask
  %out = "melt.elementwise"(%is, %x, %z) {fn = "where"} : (!mask, !m, !m) -> !m
  %dx = "melt.elementwise"(%is, %g, %zero) {fn = "where"} : (!mask, !m, !m) -> !m
  return %out, %dx : !m, !m
}

// CHECK-LABEL: func.func @overwritten_forward
// CHECK: %[[COPY:.*]] = "melt.place"(%arg0) {owner
// CHECK: return %{{.*}}, %[[COPY]] :
func.func @overwritten(%x: !m, %g: !m) -> (!m, !m) attributes {melt.forward_inputs = 1, melt.forward_outputs = 1} {
  %y = "melt.elementwise"(%x) {fn = "exp"} : (!m) -> !m
  "melt.store"(%x, %y) : (!m, !m) -> ()
  %dx = "melt.elementwise"(%g, %x) {fn = "mul"} : (!m, !m) -> !m
  return %y, %dx : !m, !m
}

// -----

!m = tensor<4xf32>

// expected-error @+1 {{a result of the forward depends on a tangent}}
func.func @joint(%x: !m, %g: !m) -> (!m, !m) attributes {melt.forward_inputs = 1, melt.forward_outputs = 1} {
  return %g, %g : !m, !m
}
