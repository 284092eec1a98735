// RUN: remelt-opt %s --lower-collectives=bucket=true --fuse --plan-memory | filecheck %s
// RUN: remelt-opt %s --lower-collectives | filecheck %s --check-prefix=OFF

// OFF-NOT: {{melt.bucket|direct|melt.assume}}

!v = tensor<6xf32>
!m = tensor<4x4xf32>
!d = tensor<?xf32, {sizes = ["s0"]}>

// CHECK-LABEL: func.func @producers_write_into_the_bucket
// CHECK: %[[BUCKET:.*]] = "melt.empty"() : () -> tensor<1x22xf32>
// CHECK-DAG: %[[FIRST:.*]] = "melt.alias"(%[[BUCKET]]) {offset = 0
// CHECK-DAG: %[[SECOND:.*]] = "melt.alias"(%[[BUCKET]]) {offset = 6
// CHECK-DAG: "melt.fusion"(%arg0, %[[FIRST]])
// CHECK-DAG: "melt.call"(%arg1, %arg1, %[[SECOND]]) {{.*}}"aten.mm.out"
// CHECK-NOT: melt.place
// CHECK: %[[FULL:.*]] = "melt.bucket"({{.*}}, %[[BUCKET]])
// CHECK: "melt.start"(%[[FULL]]) {bucket = 2
// CHECK-NOT: {{melt.start|melt.place}}
// CHECK: return
func.func @producers_write_into_the_bucket(%x: !v, %w: !m) -> (!v, !m) {
  %a = "melt.elementwise"(%x) {fn = "exp"} : (!v) -> !v
  %0 = "melt.collective"(%a) {kind = "all_reduce", op = "sum", group = "0", number = 0, needs = []} : (!v) -> !v
  %b = "melt.call"(%w, %w) {target = "aten.mm.default", args = [{torch.operand = 0}, {torch.operand = 1}]} : (!m, !m) -> !m
  %1 = "melt.collective"(%b) {kind = "all_reduce", op = "sum", group = "0", number = 1, needs = []} : (!m) -> !m
  return %0, %1 : !v, !m
}

// The second has lost its dependence here, as on a rank with an empty shard, but still has `needs`.
// CHECK-LABEL: func.func @only_independent_ones_of_one_sort
// CHECK-NOT: melt.bucket
// CHECK-COUNT-4: "melt.start"
// CHECK-NOT: melt.bucket
// CHECK: return
func.func @only_independent_ones_of_one_sort(%x: !v) {
  %0 = "melt.collective"(%x) {kind = "all_reduce", op = "sum", group = "0", number = 0, needs = []} : (!v) -> !v
  %1 = "melt.collective"(%x) {kind = "all_reduce", op = "sum", group = "0", number = 1, needs = [0]} : (!v) -> !v
  %2 = "melt.collective"(%x) {kind = "all_reduce", op = "max", group = "0", number = 2, needs = []} : (!v) -> !v
  %3 = "melt.collective"(%x) {kind = "all_reduce", op = "sum", group = "1", number = 3, needs = []} : (!v) -> !v
  return
}

// CHECK-LABEL: func.func @a_dynamic_size_is_assumed_to_stay_small
// CHECK-NEXT: "melt.assume"() {sizes = [{{.*}}262144
// CHECK: "melt.start"({{.*}}) {bucket = 2
func.func @a_dynamic_size_is_assumed_to_stay_small(%x: !d, %y: !v) attributes {melt.hints = {s0 = 100}} {
  %0 = "melt.collective"(%x) {kind = "all_reduce", op = "sum", group = "0", number = 0, needs = []} : (!d) -> !d
  %1 = "melt.collective"(%y) {kind = "all_reduce", op = "sum", group = "0", number = 1, needs = []} : (!v) -> !v
  return
}

// CHECK-LABEL: func.func @but_not_if_it_has_no_partner
// CHECK-NOT: melt.assume
// CHECK: return
func.func @but_not_if_it_has_no_partner(%x: !d) attributes {melt.hints = {s0 = 100}} {
  %0 = "melt.collective"(%x) {kind = "all_reduce", op = "sum", group = "0", number = 0, needs = []} : (!d) -> !d
  %1 = "melt.collective"(%0) {kind = "all_reduce", op = "sum", group = "0", number = 1, needs = [0]} : (!d) -> !d
  return
}
