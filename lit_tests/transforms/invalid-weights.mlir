// RUN: remelt-opt %s --split-input-file --pack-weights --verify-diagnostics

// expected-error @+1 {{cannot lay argument 0 out by the packing [2, 16, 1]}}
func.func @no_such_axis(%w: tensor<32x8xf32>) attributes {melt.target = "cpu:znver3", melt.frozen = [0], melt.packings = [[0, 2, 16, 1]]} {
  return
}

// -----

// expected-error @+1 {{cannot lay argument 0 out by the packing [0, 16, 2]}}
func.func @odd_group(%w: tensor<32x7xbf16>) attributes {melt.target = "cpu:znver3", melt.frozen = [0], melt.packings = [[0, 0, 16, 2]]} {
  return
}
