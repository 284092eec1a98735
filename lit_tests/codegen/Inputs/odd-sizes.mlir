// Sizes that call for the rarer fields. The tests put a target in the place of TARGET.

!uneven = tensor<32768x250xf32>
!long = tensor<1024x20000xf32>
!dynamic = tensor<4096x?xf32, {sizes = [4096, "s0"]}>

func.func @odd_rows(%x: !uneven, %row: tensor<250xf32>) -> !uneven attributes {TARGET} {
  %b = "melt.view"(%row) {map = ["d1"]} : (tensor<250xf32>) -> !uneven
  %y = "melt.elementwise"(%x, %b) {fn = "add"} : (!uneven, !uneven) -> !uneven
  return %y : !uneven
}

func.func @long_rows(%x: !long) -> !long attributes {TARGET} {
  %e = "melt.elementwise"(%x) {fn = "exp"} : (!long) -> !long
  %s = "melt.reduce"(%e) {kind = "sum", axes = [1]} : (!long) -> tensor<1024x1xf32>
  %b = "melt.view"(%s) {map = ["d0", 0]} : (tensor<1024x1xf32>) -> !long
  %y = "melt.elementwise"(%e, %b) {fn = "div"} : (!long, !long) -> !long
  return %y : !long
}

func.func @dynamic_rows(%x: !dynamic) -> tensor<4096x1xf32> attributes {TARGET} {
  %s = "melt.reduce"(%x) {kind = "sum", axes = [1]} : (!dynamic) -> tensor<4096x1xf32>
  return %s : tensor<4096x1xf32>
}
