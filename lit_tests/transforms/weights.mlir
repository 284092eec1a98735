// RUN: remelt-opt %s --split-input-file --hoist-weights | filecheck %s --check-prefix=HOIST
// RUN: remelt-opt %s --split-input-file --pack-weights | filecheck %s --check-prefix=PACK

// The scale depends only on a frozen argument. The widened weight would be larger than its source.
// HOIST-LABEL: func.func @scaled
// HOIST-SAME: %arg3: tensor<96xf32>) ->
// HOIST-SAME: melt.derived = 1 : i64, melt.frozen = [1, 2, 3], melt.sources = [2]
// HOIST-NOT: rsqrt
// HOIST: "melt.cast"(%arg1)
// HOIST: "melt.view"(%arg3)
// HOIST: func.func @prepare(%arg0: tensor<96xf32>) -> tensor<96xf32>
// HOIST-NEXT: fn = "rsqrt"
// PACK-LABEL: func.func @scaled
// PACK-SAME: melt.packings = []
!y = tensor<16x96xf32>
func.func @scaled(%x: tensor<16x64xf32>, %w: tensor<64x96xi8>, %variance: tensor<96xf32>) -> !y
    attributes {melt.target = "cpu:znver5", melt.vector_bits = 512, melt.frozen = [1, 2]} {
  %wide = "melt.cast"(%w) : (tensor<64x96xi8>) -> tensor<64x96xf32>
  %p = "melt.contract"(%x, %wide) : (tensor<16x64xf32>, tensor<64x96xf32>) -> !y
  %r = "melt.elementwise"(%variance) {fn = "rsqrt"} : (tensor<96xf32>) -> tensor<96xf32>
  %s = "melt.view"(%r) {map = ["d1"]} : (tensor<96xf32>) -> !y
  %y = "melt.elementwise"(%p, %s) {fn = "mul"} : (!y, !y) -> !y
  return %y : !y
}

// -----

// One row streams a weight as it lies.
// PACK-LABEL: func.func @linear
// PACK-SAME: %arg1: tensor<2x64x48xf32>, %arg2: tensor<96x64xf32>
// PACK-SAME: melt.packings = {{\[\[}}1, 0, 48, 1]]
// PACK: %[[W:.*]] = "melt.view"(%arg1) {map = ["(d1//48)", "d0", "(d1%48)"]}
// PACK: "melt.contract"(%arg0, %[[W]])
!w = tensor<96x64xf32>
!t = tensor<64x96xf32>
func.func @linear(%x: tensor<16x64xf32>, %w: !w, %v: !w, %row: tensor<1x64xf32>) -> (tensor<16x96xf32>, tensor<1x96xf32>)
    attributes {melt.target = "cpu:znver5", melt.vector_bits = 512, melt.frozen = [1, 2]} {
  %wt = "melt.view"(%w) {map = ["d1", "d0"]} : (!w) -> !t
  %vt = "melt.view"(%v) {map = ["d1", "d0"]} : (!w) -> !t
  %y = "melt.contract"(%x, %wt) : (tensor<16x64xf32>, !t) -> tensor<16x96xf32>
  %z = "melt.contract"(%row, %vt) : (tensor<1x64xf32>, !t) -> tensor<1x96xf32>
  return %y, %z : tensor<16x96xf32>, tensor<1x96xf32>
}
