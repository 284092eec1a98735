// RUN: remelt-opt %s --plan-reductions | filecheck %s

!stat = tensor<16x1xf32>

// CHECK-LABEL: func.func @a_short_row_is_swept_twice
// CHECK: kind = "max"
// CHECK: fn = "exp"
// CHECK: kind = "sum"
func.func @a_short_row_is_swept_twice(%x: tensor<16x100xf32>) -> (!stat, !stat) {
  %r:2 = "melt.reduce"(%x) {kind = "softmax", axes = [1]} : (tensor<16x100xf32>) -> (!stat, !stat)
  return %r#0, %r#1 : !stat, !stat
}

// CHECK-LABEL: func.func @a_long_row_is_swept_once
// CHECK-NEXT: kind = "softmax"
// CHECK-NEXT: kind = "welford"
// CHECK-NEXT: return
func.func @a_long_row_is_swept_once(%x: tensor<16x50000xf32>) -> (!stat, !stat) {
  %s:2 = "melt.reduce"(%x) {kind = "softmax", axes = [1]} : (tensor<16x50000xf32>) -> (!stat, !stat)
  %w:3 = "melt.reduce"(%x) {kind = "welford", axes = [1]} : (tensor<16x50000xf32>) -> (!stat, !stat, !stat)
  return %s#1, %w#1 : !stat, !stat
}

// CHECK-LABEL: func.func @columns_take_two_stages
// CHECK-NEXT: %[[PARTS:.*]] = "melt.reduce"(%arg0) {{.*}}partial} {{.*}} -> tensor<{{[0-9]+}}x1x768xf32>
// CHECK-NEXT: "melt.reduce"(%[[PARTS]]) {axes = [0], kind = "sum"}
func.func @columns_take_two_stages(%x: tensor<4096x768xf32>) -> tensor<1x768xf32> {
  %r = "melt.reduce"(%x) {kind = "sum", axes = [0]} : (tensor<4096x768xf32>) -> tensor<1x768xf32>
  return %r : tensor<1x768xf32>
}

// CHECK-LABEL: func.func @few_long_rows_are_split_and_short_ones_are_not
// CHECK-NEXT: "melt.reduce"(%arg0) {{.*}}partial}
// CHECK: "melt.reduce"(%arg1) {axes = [0], kind = "max"}
func.func @few_long_rows_are_split_and_short_ones_are_not(%long: tensor<1000000xf32>, %short: tensor<1000xf32>) -> (tensor<1xf32>, tensor<1xf32>) {
  %a = "melt.reduce"(%long) {kind = "max", axes = [0]} : (tensor<1000000xf32>) -> tensor<1xf32>
  %b = "melt.reduce"(%short) {kind = "max", axes = [0]} : (tensor<1000xf32>) -> tensor<1xf32>
  return %a, %b : tensor<1xf32>, tensor<1xf32>
}
