// RUN: remelt-opt %s --split-input-file --verify-diagnostics

func.func @unknown_kind(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs 'kind' to be 'all_reduce', 'broadcast', 'all_gather', 'reduce_scatter' or 'all_to_all', not 'shout'}}
  %0 = "melt.collective"(%x) {kind = "shout", group = "0", number = 0, needs = []} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @no_root(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs the attribute 'root'}}
  %0 = "melt.collective"(%x) {kind = "broadcast", group = "0", number = 0, needs = []} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @unknown_reduction(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs 'op' to be 'sum', 'avg', 'product', 'min', 'max', 'band', 'bor' or 'bxor', not 'median'}}
  %0 = "melt.collective"(%x) {kind = "all_reduce", op = "median", group = "0", number = 0, needs = []} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @no_ranks(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs 'ranks' to be an integer of at least 1, not 0}}
  %0 = "melt.collective"(%x) {kind = "all_gather", ranks = 0, group = "0", number = 0, needs = []} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @gaps(%x: tensor<4xf32, {strides = [2]}>) {
  // expected-error @+1 {{needs its tensors in row-major memory}}
  %0 = "melt.collective"(%x) {kind = "broadcast", root = 0, group = "0", number = 0, needs = []} : (tensor<4xf32, {strides = [2]}>) -> tensor<4xf32>
  return
}

// -----

func.func @gathers_too_little(%x: tensor<4xf32>) {
  // expected-error @+1 {{cannot make f32[4] of f32[4] by 'all_gather'}}
  %0 = "melt.collective"(%x) {kind = "all_gather", ranks = 2, group = "0", number = 0, needs = []} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @negative_number(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs 'number' to be an integer from 0 to 1048575, not -1}}
  %0 = "melt.collective"(%x) {kind = "broadcast", root = 0, group = "0", number = -1, needs = []} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @needs_itself(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs distinct 'needs' below 1}}
  %0 = "melt.collective"(%x) {kind = "broadcast", root = 0, group = "0", number = 1, needs = [1]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @starts_nothing(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs the operand 'input'}}
  %0 = "melt.start"() {kind = "broadcast", root = 0, group = "0"} : () -> !melt.object<"">
  return
}

// -----

func.func @starts_without_token(%x: tensor<4xf32>) {
  // expected-error @+1 {{takes tensors and gives a token}}
  %0 = "melt.start"(%x) {kind = "broadcast", root = 0, group = "0"} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @waits_for_a_tensor(%x: tensor<4xf32>) {
  // expected-error @+1 {{takes a token first}}
  %0 = "melt.wait"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @waits_into_less(%x: tensor<4xf32>, %token: !melt.object<"">) {
  // expected-error @+1 {{changes its shape}}
  %0 = "melt.wait"(%token, %x) : (!melt.object<"">, tensor<4xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @few_offsets(%x: tensor<1x2xf32, {strides = [4, 1]}>) {
  // expected-error @+1 {{needs an offset for each piece}}
  %0 = "melt.bucket"(%x) {offsets = [0, 2]} : (tensor<1x2xf32, {strides = [4, 1]}>) -> tensor<1x4xf32>
  return
}

// -----

func.func @bucket_of_vectors(%x: tensor<4xf32>) {
  // expected-error @+1 {{takes matrices}}
  %0 = "melt.bucket"(%x) {offsets = [0]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @pieces_overlap(%x: tensor<1x2xf32, {strides = [4, 1]}>) {
  // expected-error @+1 {{needs pieces that fill its memory, side by side}}
  %0 = "melt.bucket"(%x, %x) {offsets = [0, 1]} : (tensor<1x2xf32, {strides = [4, 1]}>, tensor<1x2xf32, {strides = [4, 1]}>) -> tensor<1x4xf32>
  return
}

// -----

func.func @short_order(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs every axis in its 'order'}}
  %0 = "melt.place"(%x) {order = []} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @for_no_tangent(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs 'only_for' to be a list of positions, not (-1,)}}
  %0 = "melt.collective"(%x) {kind = "all_reduce", op = "sum", group = "0", number = 0, needs = [], only_for = [-1]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @wait_gives_no_tensor(%token: !melt.object<"">) {
  // expected-error @+1 {{works on tensors only}}
  %0 = "melt.wait"(%token) : (!melt.object<"">) -> !melt.object<"">
  return
}
