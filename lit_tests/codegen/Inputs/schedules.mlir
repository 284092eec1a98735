// One function for each schedule. The tests put a target in the place of TARGET.

!m = tensor<4096x768xf32>
!row = tensor<4096x1xf32>
!parts = tensor<64x1x768xf32>
!odd = tensor<100001xf32>

func.func @pointwise(%x: !odd, %expanded: tensor<100001xf32, {strides = [0]}>) -> !odd attributes {TARGET} {
  %tenth = "melt.constant"() {value = 0.1} : () -> !odd
  %y = "melt.elementwise"(%x, %tenth, %expanded) {fn = "fma"} : (!odd, !odd, tensor<100001xf32, {strides = [0]}>) -> !odd
  return %y : !odd
}

func.func @transpose(%x: tensor<768x4096xf32>) -> !m attributes {TARGET} {
  %t = "melt.view"(%x) {map = ["d1", "d0"]} : (tensor<768x4096xf32>) -> !m
  return %t : !m
}

func.func @welford_columns(%x: !m) -> (!parts, !parts, !parts) attributes {TARGET} {
  %r:3 = "melt.reduce"(%x) {kind = "welford", axes = [0], partial} : (!m) -> (!parts, !parts, !parts)
  return %r#0, %r#1, %r#2 : !parts, !parts, !parts
}

func.func @persistent(%x: !m) -> !m attributes {TARGET} {
  %e = "melt.elementwise"(%x) {fn = "sqrt"} : (!m) -> !m
  %s = "melt.reduce"(%e) {kind = "sum", axes = [1]} : (!m) -> !row
  %b = "melt.view"(%s) {map = ["d0", 0]} : (!row) -> !m
  %y = "melt.elementwise"(%e, %b) {fn = "sub"} : (!m, !m) -> !m
  return %y : !m
}

func.func @inner_outer(%x: !m) -> (!row, !parts) attributes {TARGET} {
  %s = "melt.reduce"(%x) {kind = "sum", axes = [1]} : (!m) -> !row
  %p = "melt.reduce"(%x) {kind = "sum", axes = [0], partial} : (!m) -> !parts
  return %s, %p : !row, !parts
}

func.func @scatter(%base: !m, %rows: !m, %ids: tensor<4096xi64>) attributes {TARGET} {
  %i = "melt.view"(%ids) {map = ["d0"]} : (tensor<4096xi64>) -> tensor<4096x768xi64>
  %y = "melt.scatter"(%base, %rows, %i) {map = ["i0", "d1"], combine = "add"} : (!m, !m, tensor<4096x768xi64>) -> !m
  "melt.store"(%base, %y) : (!m, !m) -> ()
  return
}
