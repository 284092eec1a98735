// RUN: sed 's/{TARGET}/{melt.target = "cuda:sm_90"}/' %S/../Inputs/schedules.mlir > %t.mlir
// RUN: remelt-opt %t.mlir --fuse --plan-memory --choose-schedules --lower-kernels -o %t.kernels.mlir
// RUN: filecheck %s < %t.kernels.mlir
// RUN: not grep f64 %t.kernels.mlir
// RUN: remelt-opt %t.kernels.mlir --kernels-to-nvvm | filecheck %s --check-prefix=NVVM

// NVVM-NOT: scf.
// NVVM: llvm.func @pointwise_0({{.*}}nvvm.kernel
// NVVM: nvvm.barrier
// NVVM-NOT: scf.

// CHECK: "melt.launch"{{.*}}aligned = [0, 2], general = [{{.*}}kernel = "pointwise_0"

// Whole vectors, then the one that is left. The general variant assumes no alignment.
// CHECK-LABEL: gpu.func @pointwise_0(
// CHECK: llvm.load {{.*}} {alignment = 16 : i64} : !llvm.ptr<1> -> vector<4xf32>
// CHECK: llvm.store {{.*}} {alignment = 16 : i64} : vector<4xf32>
// CHECK: llvm.store {{.*}} {alignment = 4 : i64} : f32
// CHECK-LABEL: gpu.func @pointwise_0_general(
// CHECK-NOT: alignment = 16

// CHECK-LABEL: gpu.func @transpose_1(
// CHECK: llvm.load {{.*}} !llvm.ptr<1> -> vector<4xf32>
// CHECK: llvm.store {{.*}} !llvm.ptr<3>
// CHECK: gpu.barrier
// CHECK: llvm.load {{.*}} !llvm.ptr<3>
// CHECK: llvm.store {{.*}} vector<4xf32>, !llvm.ptr<1>

// The lanes of a vector share a count.
// CHECK-LABEL: gpu.func @reduction_2(
// CHECK-NOT: arith.divf {{.*}} vector
// CHECK: arith.divf {{.*}} : f32
// CHECK-NOT: arith.divf {{.*}} vector

// The row stays in registers: nothing is read from global memory after the shuffles.
// CHECK-LABEL: gpu.func @persistent_3(
// CHECK: nvvm.shfl.sync bfly
// CHECK-NOT: llvm.load {{.*}} !llvm.ptr<1>
// CHECK: gpu.return

// CHECK-LABEL: gpu.func @inner_outer_4(
// CHECK: scf.for {{.*}} iter_args({{.*}}vector<4xf32>

// CHECK-LABEL: gpu.func @scatter_5(
// CHECK: llvm.atomicrmw fadd
