// RUN: remelt-opt %s --plan-products | filecheck %s

!nibbles = tensor<64x128x1xui8>

// CHECK-LABEL: func.func @each_nibble_has_a_part_of_the_inner_axis
// CHECK-NOT: melt.concat
// CHECK: "melt.view"(%arg0) {map = [0, "d1*2"]}
// CHECK: "melt.view"(%arg0) {map = [0, "d1*2 + 1"]}
// CHECK: {fn = "fma"}
// CHECK: "melt.reduce"{{.*}} : (tensor<64x128xf32>) -> tensor<64x1xf32>
// CHECK-NOT: melt.call
func.func @each_nibble_has_a_part_of_the_inner_axis(%x: tensor<1x256xf32>, %packed: !nibbles) -> tensor<1x64xf32> attributes {melt.target = "cuda:sm_90"} {
  %fifteen = "melt.constant"() {value = 15} : () -> !nibbles
  %four = "melt.constant"() {value = 4} : () -> !nibbles
  %low = "melt.elementwise"(%packed, %fifteen) {fn = "and"} : (!nibbles, !nibbles) -> !nibbles
  %high = "melt.elementwise"(%packed, %four) {fn = "shr"} : (!nibbles, !nibbles) -> !nibbles
  %both = "melt.concat"(%low, %high) {axis = 2} : (!nibbles, !nibbles) -> tensor<64x128x2xui8>
  %rows = "melt.reshape"(%both) : (tensor<64x128x2xui8>) -> tensor<64x256xui8>
  %floats = "melt.cast"(%rows) : (tensor<64x256xui8>) -> tensor<64x256xf32>
  %w = "melt.view"(%floats) {map = ["d1", "d0"]} : (tensor<64x256xf32>) -> tensor<256x64xf32>
  %y = "melt.contract"(%x, %w) : (tensor<1x256xf32>, tensor<256x64xf32>) -> tensor<1x64xf32>
  return %y : tensor<1x64xf32>
}

// CHECK-LABEL: func.func @plain_weights_are_the_librarys
// CHECK: "melt.call"{{.*}} target = "aten.mm.default"
func.func @plain_weights_are_the_librarys(%x: tensor<1x256xf32>, %w: tensor<256x64xf32>) -> tensor<1x64xf32> attributes {melt.target = "cuda:sm_90"} {
  %y = "melt.contract"(%x, %w) : (tensor<1x256xf32>, tensor<256x64xf32>) -> tensor<1x64xf32>
  return %y : tensor<1x64xf32>
}
