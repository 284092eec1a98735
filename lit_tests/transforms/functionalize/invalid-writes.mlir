// RUN: remelt-opt %s --functionalize --split-input-file --verify-diagnostics

func.func @missing_operand(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{'aten.copy_.default' has invalid operands}}
  %y = torch.operator "aten.copy_.default"(%x) {aliases = [0], writes = [0]} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// -----

func.func @view_of_second_operand(%x: !torch.tensor<[4],f32>, %y: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{'demo.pick.default' must be a view of its first operand only}}
  %z = torch.operator "demo.pick.default"(%x, %y) {aliases = [1]} : (!torch.tensor<[4],f32>, !torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// -----

func.func @copy_would_broadcast_its_destination(%x: !torch.tensor<[4],f32>, %y: !torch.tensor<[2,4],f32>) {
  %false = torch.constant.bool false
  // expected-error @+1 {{cannot copy shape [2, 4] to shape [4]}}
  %z = torch.operator "aten.copy_.default"(%x, %y, %false) {aliases = [0], writes = [0]} : (!torch.tensor<[4],f32>, !torch.tensor<[2,4],f32>, !torch.bool) -> !torch.tensor<[4],f32>
  return
}

// -----

func.func @expanded_destination(%x: !torch.tensor<[4],f32> {melt.layout = {strides = [0]}}) {
  // expected-error @+1 {{cannot compile 'aten.relu_.default' on a tensor whose elements share memory}}
  %y = torch.operator "aten.relu_.default"(%x) {aliases = [0], writes = [0], pure = "aten.relu.default"} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// -----

func.func @row_of_an_expanded_argument(%x: !torch.tensor<[2,4],f32> {melt.layout = {strides = [0, 1]}}) {
  %c0 = torch.constant.int 0
  %c1 = torch.constant.int 1
  %row = torch.operator "aten.select.int"(%x, %c0, %c1) {aliases = [0]} : (!torch.tensor<[2,4],f32>, !torch.int, !torch.int) -> !torch.tensor<[4],f32>
  // expected-error @+1 {{cannot write to a part of an argument whose elements share memory}}
  %y = torch.operator "aten.relu_.default"(%row) {aliases = [0], writes = [0], pure = "aten.relu.default"} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// -----

func.func @written_twice(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{'demo.swap.default' writes to two operands that share memory}}
  torch.operator "demo.swap.default"(%x, %x) {writes = [0, 1]} : (!torch.tensor<[4],f32>, !torch.tensor<[4],f32>) -> ()
  return
}

// -----

func.func @address_in_a_negated_view(%x: !torch.tensor<[4],f32>) {
  %neg = torch.operator "aten._neg_view.default"(%x) {aliases = [0]} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  %c2 = torch.constant.int 2
  %l2 = torch.prim.ListConstruct %c2 : (!torch.int) -> !torch.list<int>
  %c1 = torch.constant.int 1
  %l1 = torch.prim.ListConstruct %c1 : (!torch.int) -> !torch.list<int>
  %c0 = torch.constant.int 0
  // expected-error @+1 {{cannot compile 'aten.as_strided.default' of a reinterpreted tensor}}
  %y = torch.operator "aten.as_strided.default"(%neg, %l2, %l1, %c0) {aliases = [0]} : (!torch.tensor<[4],f32>, !torch.list<int>, !torch.list<int>, !torch.int) -> !torch.tensor<[2],f32>
  return
}

// -----

func.func @windows_of_a_negated_view(%x: !torch.tensor<[4],f32>) {
  %neg = torch.operator "aten._neg_view.default"(%x) {aliases = [0]} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  %c0 = torch.constant.int 0
  %c2 = torch.constant.int 2
  %u = torch.operator "aten.unfold.default"(%neg, %c0, %c2, %c2) {aliases = [0]} : (!torch.tensor<[4],f32>, !torch.int, !torch.int, !torch.int) -> !torch.tensor<[2,2],f32>
  // expected-error @+1 {{cannot write through 'aten.unfold.default' of this view}}
  %y = torch.operator "aten.relu_.default"(%u) {aliases = [0], writes = [0], pure = "aten.relu.default"} : (!torch.tensor<[2,2],f32>) -> !torch.tensor<[2,2],f32>
  return
}

// -----

func.func @reads_what_it_writes(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{'demo.mix.default' reads memory that it writes}}
  torch.operator "demo.mix.default"(%x, %x) {writes = [0]} : (!torch.tensor<[4],f32>, !torch.tensor<[4],f32>) -> ()
  return
}

// -----

// expected-error @+1 {{cannot return a conjugated or negated view beside its base}}
func.func @negated_result(%x: !torch.tensor<[4],f32>) -> (!torch.tensor<[4],f32>, !torch.tensor<[4],f32>) {
  %y = torch.operator "aten.sin.default"(%x) : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  %neg = torch.operator "aten._neg_view.default"(%y) {aliases = [0]} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return %y, %neg : !torch.tensor<[4],f32>, !torch.tensor<[4],f32>
}

// -----

func.func @frees_a_temporary(%x: !torch.tensor<[4],f32>) {
  %zero = torch.constant.int 0
  %y = torch.operator "aten.sin.default"(%x) : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  // expected-error @+1 {{cannot resize the storage of a tensor that is no argument}}
  torch.operator "inductor.resize_storage_bytes_.default"(%y, %zero) {effects = "ordered"} : (!torch.tensor<[4],f32>, !torch.int) -> ()
  return
}
