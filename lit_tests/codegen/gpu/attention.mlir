// RUN: remelt-opt %s --melt-optimize --choose-schedules > %t.mlir
// RUN: filecheck %s --check-prefix=CHOSEN < %t.mlir
// RUN: remelt-opt %t.mlir --lower-kernels | filecheck %s
// RUN: sed 's/step = 64/step = 48/' %t.mlir | not remelt-opt --lower-kernels 2>&1 | filecheck %s --check-prefix=STEP
// RUN: sed 's/sums = \[0\]/sums = [1]/' %t.mlir | not remelt-opt --lower-kernels 2>&1 | filecheck %s --check-prefix=SUMS
// RUN: sed 's/sm_80/sm_75/' %s | not remelt-opt --melt-optimize --lower-kernels 2>&1 | filecheck %s --check-prefix=OLD

// STEP: schedule field 'nests[0].passes[0].step' is 48, but must be a power of two from 16 to 128
// SUMS: schedule field 'general[0].passes[0].sums[0]' is 1, but must be one of [0]
// OLD: attention on tensor cores needs sm_80 or later

!rows = tensor<128x16xbf16>
!scores = tensor<128x128xf32>
!mask = tensor<128x128xi1>
!index = tensor<128x128xi32>

// CHOSEN: nests = [{index_width = 32 : i64, kind = "attention", {{.*}} passes = [{rows = 16 : i64, step = 64 : i64, sums = [0]}], threads = 128 : i64, width = 8 : i64}]

// CHECK-LABEL: gpu.func @attention_0(
// CHECK: nvvm.cp.async.shared.global
// CHECK: scf.while
// CHECK: nvvm.cp.async.wait.group 0
// CHECK-NEXT: gpu.barrier
// CHECK: nvvm.cp.async.commit.group
// CHECK: nvvm.ldmatrix
// CHECK: nvvm.mma.sync
// CHECK-NOT: gpu.barrier
// CHECK-LABEL: gpu.func @attention_0_general(
// CHECK-NOT: nvvm.cp.async.shared.global
// CHECK: nvvm.mma.sync
func.func @a_step_has_one_barrier(%q: !rows, %k: !rows, %v: !rows) -> !rows attributes {melt.target = "cuda:sm_80"} {
  %keys = "melt.view"(%k) {map = ["d1", "d0"]} : (!rows) -> tensor<16x128xbf16>
  %i = "melt.iota"() {expr = "d0"} : () -> !index
  %j = "melt.iota"() {expr = "d1"} : () -> !index
  %causal = "melt.elementwise"(%i, %j) {fn = "ge"} : (!index, !index) -> !mask
  %y = "melt.attention"(%q, %keys, %v, %causal) ({ ^bb0(%s: !scores, %seen: !mask):
    %zero = "melt.constant"() {value = 0.0} : () -> !scores
    %w = "melt.elementwise"(%seen, %s, %zero) {fn = "where"} : (!mask, !scores, !scores) -> !scores
    "melt.yield"(%seen, %w) : (!mask, !scores) -> ()
  }) {scores = 1, sums = ["keys"]} : (!rows, tensor<16x128xbf16>, !rows, !mask) -> !rows
  return %y : !rows
}
