// RUN: remelt-opt %s --split-input-file --verify-diagnostics

// Each message about a fusion and its region.

func.func @argument_type(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs a block argument of each operand's type}}
  %0 = "melt.fusion"(%a) ({
  ^bb0(%x: tensor<4xi64>):
    "melt.yield"(%x) : (tensor<4xi64>) -> ()
  }) : (tensor<4xf32>) -> tensor<4xi64>
  return
}

// -----

func.func @yielded_type(%a: tensor<4xf32>) {
  // expected-error @+1 {{must yield its results' types}}
  %0 = "melt.fusion"(%a) ({
  ^bb0(%x: tensor<4xf32>):
    "melt.yield"(%x) : (tensor<4xf32>) -> ()
  }) : (tensor<4xf32>) -> tensor<4xi64>
  return
}

// -----

func.func @destination_type(%a: tensor<4xf32>, %b: tensor<4xi64>) {
  // expected-error @+1 {{needs a destination of each result's type}}
  %0 = "melt.fusion"(%a, %b) ({
  ^bb0(%x: tensor<4xf32>):
    "melt.yield"(%x) : (tensor<4xf32>) -> ()
  }) : (tensor<4xf32>, tensor<4xi64>) -> tensor<4xf32>
  return
}

// -----

func.func @holds_host_work() {
  // expected-error @+1 {{cannot hold 'melt.empty'}}
  %0 = "melt.fusion"() ({
    %x = "melt.empty"() : () -> tensor<4xf32>
    "melt.yield"(%x) : (tensor<4xf32>) -> ()
  }) : () -> tensor<4xf32>
  return
}

// -----

func.func @holds_another_dialect() {
  // expected-error @+1 {{expected a 'melt' operation, found 'arith.constant'}}
  %0 = "melt.fusion"() ({
    %x = arith.constant dense<0.0> : tensor<4xf32>
    "melt.yield"(%x) : (tensor<4xf32>) -> ()
  }) : () -> tensor<4xf32>
  return
}

// -----

func.func @no_block() {
  // expected-error @+1 {{needs one block that ends in 'melt.yield'}}
  "melt.fusion"() ({
    // nothing
  }) : () -> ()
  return
}

// -----

func.func @empty_block() {
  // expected-error @+1 {{empty block: expect at least a terminator}}
  "melt.fusion"() ({
  ^bb0:
  }) : () -> ()
  return
}

// -----

func.func @value_defines_itself() {
  // expected-error @+1 {{has a 'melt.cast' that uses a value before its definition}}
  %0 = "melt.fusion"() ({
    %x = "melt.cast"(%x) : (tensor<4xf32>) -> tensor<4xf32>
    "melt.yield"(%x) : (tensor<4xf32>) -> ()
  }) : () -> tensor<4xf32>
  return
}

// -----

func.func @yield_ends_a_function() {
  // expected-error @+1 {{'melt.yield' op must end a 'melt.fusion'}}
  "melt.yield"() : () -> ()
}
