// RUN: remelt-opt %s --simplify --lower-collectives --fuse --plan-memory | filecheck %s

!shard = tensor<8x32xf32>
!wire = tensor<16x32xf32>
!whole = tensor<8x64xf32>
!sums = tensor<8x1xf32>

// CHECK-LABEL: func.func @a_gather_on_the_last_axis_is_its_consumers_indexing
// CHECK-NOT: melt.fusion
// CHECK: "melt.start"(%arg0, %{{.*}})
// CHECK-NEXT: %[[WIRE:.*]] = "melt.wait"
// CHECK: "melt.fusion"(%[[WIRE]], %{{.*}})
// CHECK-NOT: {{melt.concat|melt.place|melt.fusion|melt.wait}}
// CHECK: return
func.func @a_gather_on_the_last_axis_is_its_consumers_indexing(%x: !shard) -> !whole {
  %wire = "melt.collective"(%x) {kind = "all_gather", ranks = 2, group = "0", number = 0, needs = []} : (!shard) -> !wire
  %first = "melt.view"(%wire) {map = ["d0", "d1"]} : (!wire) -> !shard
  %second = "melt.view"(%wire) {map = ["d0 + 8", "d1"]} : (!wire) -> !shard
  %whole = "melt.concat"(%first, %second) {axis = 1} : (!shard, !shard) -> !whole
  %y = "melt.elementwise"(%whole) {fn = "exp"} : (!whole) -> !whole
  return %y : !whole
}

// CHECK-LABEL: func.func @the_producer_of_a_scatter_writes_the_wire_layout
// CHECK: %[[WRITTEN:.*]] = "melt.fusion"
// CHECK: "melt.reduce"
// CHECK-NOT: melt.fusion
// CHECK: %[[WIRE:.*]] = "melt.alias"(%[[WRITTEN]])
// CHECK-NOT: melt.fusion
// CHECK: "melt.start"(%[[WIRE]], %{{.*}})
func.func @the_producer_of_a_scatter_writes_the_wire_layout(%x: !whole) -> !shard {
  %sums = "melt.reduce"(%x) {kind = "sum", axes = [1]} : (!whole) -> !sums
  %wide = "melt.view"(%sums) {map = ["d0", 0]} : (!sums) -> !whole
  %y = "melt.elementwise"(%x, %wide) {fn = "div"} : (!whole, !whole) -> !whole
  %left = "melt.view"(%y) {map = ["d0", "d1"]} : (!whole) -> !shard
  %right = "melt.view"(%y) {map = ["d0", "d1 + 32"]} : (!whole) -> !shard
  %wire = "melt.concat"(%left, %right) {axis = 0} : (!shard, !shard) -> !wire
  %z = "melt.collective"(%wire) {kind = "reduce_scatter", op = "sum", ranks = 2, group = "0", number = 0, needs = []} : (!wire) -> !shard
  return %z : !shard
}

// CHECK-LABEL: func.func @a_dead_value_is_reduced_in_place
// CHECK: %[[Y:.*]] = "melt.fusion"
// CHECK-NOT: {{melt.fusion|melt.empty}}
// CHECK: %[[TOKEN:.*]] = "melt.start"(%[[Y]])
// CHECK-NEXT: "melt.wait"(%[[TOKEN]], %[[Y]])
func.func @a_dead_value_is_reduced_in_place(%x: !shard) -> !shard {
  %y = "melt.elementwise"(%x) {fn = "exp"} : (!shard) -> !shard
  %z = "melt.collective"(%y) {kind = "all_reduce", op = "sum", group = "0", number = 0, needs = []} : (!shard) -> !shard
  return %z : !shard
}

// CHECK-LABEL: func.func @so_is_an_argument_that_gets_the_result
// CHECK-NEXT: "melt.start"(%arg0)
// CHECK-NOT: melt.fusion
// CHECK: return
func.func @so_is_an_argument_that_gets_the_result(%x: !shard) {
  %z = "melt.collective"(%x) {kind = "all_reduce", op = "sum", group = "0", number = 0, needs = []} : (!shard) -> !shard
  "melt.store"(%x, %z) : (!shard, !shard) -> ()
  return
}

// CHECK-LABEL: func.func @a_live_value_is_copied_first
// CHECK: %[[COPY:.*]] = "melt.fusion"(%arg0, %{{.*}})
// CHECK: "melt.start"(%[[COPY]])
func.func @a_live_value_is_copied_first(%x: !shard) -> !shard {
  %z = "melt.collective"(%x) {kind = "all_reduce", op = "sum", group = "0", number = 0, needs = []} : (!shard) -> !shard
  return %z : !shard
}
