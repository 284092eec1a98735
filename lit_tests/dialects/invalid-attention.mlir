// RUN: remelt-opt %s --split-input-file --verify-diagnostics

// Each message of the verifier of `melt.attention`.

!t = tensor<4x4xf32>
!m = tensor<4x4xi1>
func.func @too_few_operands(%x: !t) {
  // expected-error @+1 {{needs a sum, and operands for each}}
  %0 = "melt.attention"(%x, %x) ({ ^bb0(%s: !t, %m: !m):
    "melt.yield"(%m, %s) : (!m, !t) -> ()
  }) {scores = 1, sums = ["keys"]} : (!t, !t) -> (!t)
  return
}

// -----

!t = tensor<4x4xf32>
!m = tensor<4x4xi1>
func.func @types_differ(%x: !t, %double: tensor<4x4xf64>, %mask: !m) {
  // expected-error @+1 {{needs matrices of floats that it can sum in one type}}
  %0 = "melt.attention"(%x, %x, %double, %mask) ({ ^bb0(%s: !t, %m: !m):
    "melt.yield"(%m, %s) : (!m, !t) -> ()
  }) {scores = 1, sums = ["keys"]} : (!t, !t, tensor<4x4xf64>, !m) -> (!t)
  return
}

// -----

!t = tensor<4x4xf32>
!m = tensor<4x4xi1>
func.func @scores_do_not_fit(%wide: tensor<4x8xf32>, %x: !t, %mask: !m) {
  // expected-error @+1 {{cannot multiply f32[4, 8] by f32[4, 4] into scores of shape [4, 4]}}
  %0 = "melt.attention"(%wide, %x, %x, %mask) ({ ^bb0(%s: !t, %m: !m):
    "melt.yield"(%m, %s) : (!m, !t) -> ()
  }) {scores = 1, sums = ["keys"]} : (tensor<4x8xf32>, !t, !t, !m) -> (!t)
  return
}

// -----

!t = tensor<4x4xf32>
!m = tensor<4x4xi1>
func.func @too_few_arguments(%x: !t, %mask: !m) {
  // expected-error @+1 {{needs a block argument for each score and captured operand}}
  %0 = "melt.attention"(%x, %x, %x, %mask, %x) ({ ^bb0(%s: !t, %m: !m):
    "melt.yield"(%m, %s) : (!m, !t) -> ()
  }) {scores = 1, sums = ["keys"]} : (!t, !t, !t, !m, !t) -> (!t)
  return
}

// -----

!t = tensor<4x4xf32>
!m = tensor<4x4xi1>
func.func @holds_a_view(%x: !t, %mask: !m) {
  // expected-error @+1 {{cannot hold 'melt.view'}}
  %0 = "melt.attention"(%x, %x, %x, %mask) ({ ^bb0(%s: !t, %m: !m):
    %t = "melt.view"(%s) {map = ["d1", "d0"]} : (!t) -> !t
    "melt.yield"(%m, %s) : (!m, !t) -> ()
  }) {scores = 1, sums = ["keys"]} : (!t, !t, !t, !m) -> (!t)
  return
}

// -----

!t = tensor<4x4xf32>
!m = tensor<4x4xi1>
func.func @no_mask(%x: !t, %mask: !m) {
  // expected-error @+1 {{must yield a mask, and f32}}
  %0 = "melt.attention"(%x, %x, %x, %mask) ({ ^bb0(%s: !t, %m: !m):
    "melt.yield"(%s, %s) : (!t, !t) -> ()
  }) {scores = 1, sums = ["keys"]} : (!t, !t, !t, !m) -> (!t)
  return
}

// -----

!t = tensor<4x4xf32>
!m = tensor<4x4xi1>
func.func @mask_of_scores(%x: !t, %mask: !m) {
  // expected-error @+1 {{yields a mask or weights that depend on the scores}}
  %0 = "melt.attention"(%x, %x, %x, %mask) ({ ^bb0(%s: !t, %m: !m):
    %own = "melt.elementwise"(%s, %s) {fn = "eq"} : (!t, !t) -> !m
    "melt.yield"(%own, %s) : (!m, !t) -> ()
  }) {scores = 1, sums = ["keys"]} : (!t, !t, !t, !m) -> (!t)
  return
}

// -----

!t = tensor<4x4xf32>
!m = tensor<4x4xi1>
func.func @stores_under_a_mask(%x: !t, %mask: !m) {
  // expected-error @+1 {{needs a true mask, since it stores what the block yields}}
  %0:2 = "melt.attention"(%x, %x, %x, %mask) ({ ^bb0(%s: !t, %m: !m):
    "melt.yield"(%m, %s, %s) : (!m, !t, !t) -> ()
  }) {scores = 1, sums = ["keys"]} : (!t, !t, !t, !m) -> (!t, !t)
  return
}

// -----

!t = tensor<4x4xf32>
!m = tensor<4x4xi1>
func.func @softmax_without_logits(%x: !t, %mask: !m) {
  // expected-error @+1 {{has one sum, over keys, and logits}}
  %0 = "melt.attention"(%x, %x, %x, %mask) ({ ^bb0(%s: !t, %m: !m):
    %one = "melt.constant"() {value = 1.0} : () -> !t
    "melt.yield"(%m, %one) : (!m, !t) -> ()
  }) {scores = 1, sums = ["keys"], softmax} : (!t, !t, !t, !m) -> (!t)
  return
}

// -----

!t = tensor<4x4xf32>
!m = tensor<4x4xi1>
func.func @too_many_results(%x: !t, %mask: !m) {
  // expected-error @+1 {{has the wrong number of results}}
  %0:2 = "melt.attention"(%x, %x, %x, %mask) ({ ^bb0(%s: !t, %m: !m):
    "melt.yield"(%m, %s) : (!m, !t) -> ()
  }) {scores = 1, sums = ["keys"]} : (!t, !t, !t, !m) -> (!t, !t)
  return
}

// -----

!t = tensor<4x4xf32>
!m = tensor<4x4xi1>
func.func @rows_do_not_fit(%x: !t, %wide: tensor<4x8xf32>, %mask: !m) {
  // expected-error @+1 {{cannot sum f32[4, 8] over keys into f32[4, 4]}}
  %0 = "melt.attention"(%x, %x, %wide, %mask) ({ ^bb0(%s: !t, %m: !m):
    "melt.yield"(%m, %s) : (!m, !t) -> ()
  }) {scores = 1, sums = ["keys"]} : (!t, !t, tensor<4x8xf32>, !m) -> (!t)
  return
}

// -----

!t = tensor<4x4xf32>
!m = tensor<4x4xi1>
func.func @sum_in_another_type(%x: !t, %mask: !m) {
  // expected-error @+1 {{sums in f32}}
  %0 = "melt.attention"(%x, %x, %x, %mask) ({ ^bb0(%s: !t, %m: !m):
    "melt.yield"(%m, %s) : (!m, !t) -> ()
  }) {scores = 1, sums = ["keys"]} : (!t, !t, !t, !m) -> (tensor<4x4xf64>)
  return
}

// -----

!t = tensor<4x4xf32>
!m = tensor<4x4xi1>
func.func @stored_type_differs(%x: !t, %mask: !m) {
  // expected-error @+1 {{needs a result of type f32[4, 4]}}
  %0:2 = "melt.attention"(%x, %x, %x, %mask) ({ ^bb0(%s: !t, %m: !m):
    %true = "melt.constant"() {value = true} : () -> !m
    "melt.yield"(%true, %s, %s) : (!m, !t, !t) -> ()
  }) {scores = 1, sums = ["keys"]} : (!t, !t, !t, !m) -> (!t, !m)
  return
}
