// A part with an error is reported at its line in the file, and the other parts still print.
// RUN: not remelt-opt %s --split-input-file > %t.out 2> %t.err
// RUN: filecheck %s < %t.out
// RUN: filecheck %s --check-prefix=ERROR < %t.err

// CHECK: func.func private @first
func.func private @first()

// -----

// ERROR: split-input.mlir:15:10: error: use of undeclared SSA value name
// ERROR-NEXT: return %missing : f32
// ERROR-NEXT: ^
func.func @second() -> f32 {
  return %missing : f32
}

// CHECK-NOT: @second
// CHECK: func.func private @third

// -----

func.func private @third()
