// RUN: remelt-opt %s --cse | filecheck %s
// RUN: remelt-opt -cse < %s | filecheck %s
// RUN: remelt-opt %s --pass-pipeline='builtin.module(func.func(cse, canonicalize{max-iterations=2}))' | filecheck %s
// RUN: remelt-opt %s --cse --symbol-dce --mlir-print-ir-after-all -o %t 2>&1 | filecheck %s --check-prefix=ALL
// RUN: remelt-opt %s --cse --symbol-dce --mlir-print-ir-before=cse -o %t 2>&1 | filecheck %s --check-prefix=BEFORE
// RUN: remelt-opt %s --cse --mlir-timing -o %t 2>&1 | filecheck %s --check-prefix=TIMING
// RUN: remelt-opt %s --mlir-print-debuginfo --mlir-print-local-scope | filecheck %s --check-prefix=LOCATIONS

// CHECK-LABEL: func.func @pure_ops_merge_and_calls_stay
// CHECK-NEXT: %[[E:.*]] = "melt.elementwise"
// CHECK-NEXT: "melt.call"
// CHECK-NEXT: "melt.call"
// CHECK-NEXT: return %[[E]], %[[E]]

// ALL: // -----// IR Dump After cse //----- //
// ALL: // -----// IR Dump After symbol-dce //----- //

// BEFORE: IR Dump Before cse
// BEFORE-COUNT-2: "melt.elementwise"
// BEFORE-NOT: IR Dump

// TIMING: Execution time report
// TIMING: %) parser
// TIMING: %) cse
// TIMING: (100.0%) Total

// LOCATIONS: "melt.elementwise"{{.*}} loc("model.py":3:1)
// LOCATIONS: "melt.elementwise"{{.*}} loc("{{.*}}upstream-passes.mlir":{{[0-9]+}}:8)
func.func @pure_ops_merge_and_calls_stay(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = "melt.elementwise"(%x) {fn = "exp"} : (tensor<4xf32>) -> tensor<4xf32> loc("model.py":3:1)
  %1 = "melt.elementwise"(%x) {fn = "exp"} : (tensor<4xf32>) -> tensor<4xf32>
  "melt.call"() {target = "aten._print.default", args = ["hello"]} : () -> ()
  "melt.call"() {target = "aten._print.default", args = ["hello"]} : () -> ()
  return %0, %1 : tensor<4xf32>, tensor<4xf32>
}
