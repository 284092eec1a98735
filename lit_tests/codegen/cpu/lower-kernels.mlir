// RUN: sed 's/{TARGET}/{melt.target = "cpu:x86-64-v4", melt.vector_bits = 512}/' %S/../Inputs/schedules.mlir > %t.mlir
// RUN: remelt-opt %t.mlir --fuse --plan-memory --choose-schedules --lower-kernels -o %t.kernels.mlir
// RUN: filecheck %s < %t.kernels.mlir
// RUN: not grep f64 %t.kernels.mlir
// RUN: remelt-opt %t.kernels.mlir --kernels-to-llvm | filecheck %s --check-prefix=LLVM

// LLVM-NOT: scf.
// LLVM: llvm.func @pointwise_0(
// LLVM: llvm.call @GOMP_parallel
// LLVM-NOT: scf.

// The expanded operand is one element, read outside the loops, and the tail is masked. A vector
// spans two registers.
// CHECK-LABEL: func.func @pointwise_0.nest0
// CHECK: llvm.load {{.*}} -> f32
// CHECK: scf.for
// CHECK: llvm.intr.masked.load {{.*}} -> vector<32xf32>
// CHECK: llvm.intr.masked.store

// A result this large bypasses the caches.
// CHECK-LABEL: func.func @transpose_1.nest0
// CHECK-NOT: masked.gather
// CHECK: vector.shuffle
// CHECK-NOT: masked.gather
// CHECK: llvm.store {{.*}}nontemporal
// CHECK: llvm.fence

// All columns have seen as many rows, so the division is scalar and outside their loop.
// CHECK-LABEL: func.func @reduction_2.nest0
// CHECK: arith.divf {{.*}} : f32
// CHECK: scf.for
// CHECK-NOT: arith.divf

// The root is kept by the sweep that sums it, and the second sweep reloads it.
// CHECK-LABEL: func.func @persistent_3.nest0
// CHECK: llvm.alloca
// CHECK: llvm.intr.sqrt
// CHECK: llvm.store
// CHECK: arith.addf
// CHECK: scf.for
// CHECK-NOT: llvm.intr.sqrt
// CHECK: arith.subf

// CHECK-LABEL: func.func @inner_outer_4.nest0
// CHECK: llvm.intr.prefetch

// Threads share out the columns, so no two add to one element.
// CHECK-LABEL: func.func @scatter_5.nest0
// CHECK-NOT: atomicrmw
// CHECK: arith.addf {{.*}} : vector<32xf32>
