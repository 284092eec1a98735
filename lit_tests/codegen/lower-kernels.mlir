// RUN: remelt-opt %s --fuse --plan-memory --lower-kernels | filecheck %s
// RUN: remelt-opt %s --fuse --plan-memory --lower-kernels=index-width=64 | filecheck %s --check-prefix=WIDE
// RUN: remelt-opt %s --fuse --plan-memory --lower-kernels --drop-host | filecheck %s --check-prefix=KERNELS
// RUN: not remelt-opt %s --fuse --plan-memory --lower-kernels=index-width=32 2>&1 | filecheck %s --check-prefix=NARROW
// RUN: not remelt-opt %s --fuse --plan-memory --lower-kernels=index-width=16 2>&1 | filecheck %s --check-prefix=ODD
// RUN: not remelt-opt %s --fuse --lower-kernels 2>&1 | filecheck %s --check-prefix=UNPLANNED

// A fusion without a schedule gets the one that `choose-schedules` would give it.
// RUN: remelt-opt %s --fuse --plan-memory --choose-schedules -o %t.scheduled.mlir
// RUN: remelt-opt %t.scheduled.mlir --lower-kernels -o %t.obeyed.mlir
// RUN: remelt-opt %s --fuse --plan-memory --lower-kernels | diff - %t.obeyed.mlir
// RUN: not remelt-opt %t.scheduled.mlir --lower-kernels=index-width=64 2>&1 | filecheck %s --check-prefix=CONTRARY
// RUN: not remelt-opt %s --fuse --plan-memory --choose-schedules=index-width=32 2>&1 | filecheck %s --check-prefix=NARROW
// CONTRARY: error: index width is 64, but the schedule says 32

// Only the first fusion is edited. Choosing again leaves that alone, and it gets a kernel of its own.
// RUN: sed '0,/width = 16 : i64}/s//width = 4 : i64}/' %t.scheduled.mlir | remelt-opt --choose-schedules --lower-kernels | filecheck %s --check-prefix=EDITED
// EDITED: kernel = "pointwise_0"
// EDITED: kernel = "pointwise_1"
// EDITED-LABEL: func.func @pointwise_0.nest0
// EDITED: arith.mulf {{.*}} vector<4xf32>
// EDITED-LABEL: func.func @pointwise_1.nest0
// EDITED: arith.mulf {{.*}} vector<16xf32>

// WIDE-NOT: limits
// KERNELS-NOT: "melt.launch"
// KERNELS: func.func @pointwise_0(
// KERNELS-NOT: "melt.launch"
// NARROW: error: index width 32 is too narrow for a tensor that spans 3000000000 elements
// ODD: error: index width is 16, not 32 or 64
// UNPLANNED: error: a fusion has no destinations: run 'plan-memory' first

!m = tensor<?x64xf32, {sizes = ["s0", 64]}>

// Equal fusions share a kernel, even if they draw from different random streams.
// CHECK-LABEL: func.func @first
// CHECK: "melt.launch"{{.*}}kernel = "pointwise_0", limits = ["s0*64 + {{[0-9]+}}"]{{.*}}sizes = ["s0", 3]
func.func @first(%x: !m, %seed: tensor<i64>) -> !m {
  %r = "melt.random"(%seed) {stream = 3} : (tensor<i64>) -> !m
  %y = "melt.elementwise"(%x, %r) {fn = "mul"} : (!m, !m) -> !m
  return %y : !m
}

// CHECK-LABEL: func.func @second
// CHECK: "melt.launch"{{.*}}kernel = "pointwise_0"{{.*}}sizes = ["s0", 4]
func.func @second(%x: !m, %seed: tensor<i64>) -> !m {
  %r = "melt.random"(%seed) {stream = 4} : (tensor<i64>) -> !m
  %y = "melt.elementwise"(%x, %r) {fn = "mul"} : (!m, !m) -> !m
  return %y : !m
}

func.func @large(%x: tensor<3000000000xi8>) -> tensor<3000000000xi8> {
  %y = "melt.elementwise"(%x) {fn = "neg"} : (tensor<3000000000xi8>) -> tensor<3000000000xi8>
  return %y : tensor<3000000000xi8>
}

// CHECK-LABEL: func.func @pointwise_0.nest0
// CHECK: scf.for {{.*}} : i32 {
// CHECK-LABEL: func.func @pointwise_1.nest0
// CHECK: scf.for {{.*}} : i64 {
