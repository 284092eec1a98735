// RUN: remelt-opt %s --split-input-file --verify-diagnostics

func.func @same_line() {
  return %x : f32 // expected-error {{undeclared SSA value}}
}

// -----

// expected-note @below {{see existing symbol definition here}}
func.func private @twice()
func.func private @twice()
// expected-error-re @above {{redefinition of symbol named '{{[a-z]+}}'}}

// -----

func.func @located_in_another_file(%x: tensor<4xf32>) {
  // expected-error @unknown {{needs one shape}}
  %0 = "melt.cast"(%x) : (tensor<4xf32>) -> tensor<5xf32> loc(callsite("f"("a.py":1:1) at "b.py":2:1))
  return
}
