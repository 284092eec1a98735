// RUN: remelt-opt %s --split-input-file --verify-diagnostics --simplify | filecheck %s

// CHECK-LABEL: func.func @another_dialects_attribute_passes
// CHECK: "melt.place"(%{{.*}}) {mine.note = 1 : i64, owner = 1 : i64}
func.func @another_dialects_attribute_passes(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = "melt.place"(%x) {mine.note = 1, owner = 1} : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @misspelt(%x: tensor<4xf32>) {
  // expected-error @+1 {{has no attribute 'ownr'; did you mean 'owner'?}}
  %y = "melt.place"(%x) {ownr = 1} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @of_another_operation(%x: tensor<4xf32>) {
  // expected-error @+1 {{'melt.cast' op has no attribute 'axis'}}
  %y = "melt.cast"(%x) {axis = 0} : (tensor<4xf32>) -> tensor<4xf64>
  return
}

// -----

func.func @flag_with_a_value(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs 'partial' to be a unit attribute, not False}}
  %y = "melt.reduce"(%x) {kind = "sum", axes = [0], partial = false} : (tensor<4xf32>) -> tensor<1xf32>
  return
}

// -----

func.func @no_result(%x: tensor<4xf32>) {
  // expected-error @+1 {{has 0 results, but gives 1}}
  "melt.cast"(%x) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @nests(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs an entry of 'nests' for each result}}
  %y = "melt.fusion"(%x) ({ ^bb0(%a: tensor<4xf32>): "melt.yield"(%a) : (tensor<4xf32>) -> () }) {nests = [0, 1]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @overwrites(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs a result and an operand in each of its 'overwrites'}}
  %y = "melt.fusion"(%x) ({ ^bb0(%a: tensor<4xf32>): "melt.yield"(%a) : (tensor<4xf32>) -> () }) {overwrites = [[0, 1]]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @in_place(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs distinct 'in_place' below 1}}
  %y = "melt.fusion"(%x) ({ ^bb0(%a: tensor<4xf32>): "melt.yield"(%a) : (tensor<4xf32>) -> () }) {in_place = [1]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

// expected-error @+1 {{the function has no attribute 'determinstic'; did you mean 'deterministic'?}}
func.func @function(%x: tensor<4xf32>) attributes {melt.determinstic} {
  return
}

// -----

// expected-error @+1 {{the function needs 'hints' to be a dictionary of integers}}
func.func @hints(%x: tensor<4xf32>) attributes {melt.hints = {s0 = "8"}} {
  return
}

// -----

// expected-error @+1 {{'melt.forward_inputs' must be between 0 and 1}}
func.func @too_many_inputs(%x: tensor<4xf32>) attributes {melt.forward_inputs = 2} {
  return
}

// -----

// expected-error @+1 {{'melt.forward_weights' must list positions below 1}}
func.func @weights(%x: tensor<4xf32>) attributes {melt.forward_inputs = 1, melt.forward_weights = [1]} {
  return
}

// -----

// expected-error @+1 {{the attributes of its weights must list positions below 1}}
func.func @frozen(%x: tensor<4xf32>) attributes {melt.frozen = [1]} {
  return
}

// -----

// expected-error @+1 {{'melt.packings' needs a position, an axis, a width and a group in each}}
func.func @packings(%x: tensor<4xf32>) attributes {melt.packings = [[0, 0, 16]]} {
  return
}
