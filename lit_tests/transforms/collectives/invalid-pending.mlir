// RUN: remelt-opt %s --split-input-file --verify-diagnostics --overlap-collectives

func.func @lost(%x: tensor<4xf32>) {
  // expected-error @+1 {{'melt.start' has no wait}}
  %token = "melt.start"(%x) {kind = "all_reduce", op = "sum", group = "0"} : (tensor<4xf32>) -> !melt.object<"">
  return
}

// -----

func.func @waited_twice(%x: tensor<4xf32>) {
  %token = "melt.start"(%x) {kind = "all_reduce", op = "sum", group = "0"} : (tensor<4xf32>) -> !melt.object<"">
  %y = "melt.wait"(%token) : (!melt.object<"">) -> tensor<4xf32>
  // expected-error @+1 {{'melt.wait' needs the token of a pending start}}
  %z = "melt.wait"(%token) : (!melt.object<"">) -> tensor<4xf32>
  return
}

// -----

func.func @waits_for_other_memory(%x: tensor<4xf32>, %other: tensor<4xf32>) {
  %token = "melt.start"(%x) {kind = "all_reduce", op = "sum", group = "0"} : (tensor<4xf32>) -> !melt.object<"">
  // expected-error @+1 {{'melt.wait' must hold the operands of its start}}
  %y = "melt.wait"(%token, %other) : (!melt.object<"">, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @read_too_soon(%x: tensor<4xf32>) {
  %out = "melt.empty"() : () -> tensor<8xf32>
  %token = "melt.start"(%x, %out) {kind = "all_gather", ranks = 2, group = "0"} : (tensor<4xf32>, tensor<8xf32>) -> !melt.object<"">
  %half = "melt.alias"(%out) {offset = 4} : (tensor<8xf32>) -> tensor<4xf32>
  // expected-error @+1 {{'melt.call' uses the result of a collective before its wait}}
  %sum = "melt.call"(%half) {target = "aten.sum.default", args = [{torch.operand = 0}]} : (tensor<4xf32>) -> tensor<f32>
  %y = "melt.wait"(%token, %x, %out) : (!melt.object<"">, tensor<4xf32>, tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @reused_in_flight(%x: tensor<4xf32>) {
  %out = "melt.empty"() : () -> tensor<8xf32>
  %token = "melt.start"(%x, %out) {kind = "all_gather", ranks = 2, group = "0"} : (tensor<4xf32>, tensor<8xf32>) -> !melt.object<"">
  %again = "melt.empty"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  // expected-error @+1 {{'melt.launch' overwrites the operand of a collective before its wait}}
  %filled = "melt.launch"(%again) {kernel = "fill", sizes = []} : (tensor<4xf32>) -> tensor<4xf32>
  %y = "melt.wait"(%token, %x, %out) : (!melt.object<"">, tensor<4xf32>, tensor<8xf32>) -> tensor<8xf32>
  return
}
