// RUN: remelt-opt %s --convert-torch-to-melt --split-input-file --verify-diagnostics

func.func @still_writes(%x: !torch.vtensor<[4],f32>) {
  // expected-error @+1 {{'aten.relu_.default' writes to its operand: run 'functionalize' first}}
  %y = torch.operator "aten.relu_.default"(%x) {aliases = [0], writes = [0]} : (!torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32>
  return
}

// -----

func.func @reads_after_the_write_back(%x: !torch.vtensor<[4],f32>, %y: !torch.vtensor<[4],f32>) {
  %false = torch.constant.bool false
  torch.operator "aten.copy_.default"(%x, %y, %false) {writes = [0]} : (!torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>, !torch.bool) -> ()
  // expected-error @+1 {{'aten.sin.default' reads an overwritten argument: run 'functionalize' first}}
  %z = torch.operator "aten.sin.default"(%x) : (!torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32>
  return
}

// -----

func.func @axis_out_of_range(%x: !torch.vtensor<[4],f32>) {
  %c3 = torch.constant.int 3
  %false = torch.constant.bool false
  // expected-error @+1 {{cannot convert 'aten._softmax.default': axis 3 is out of range for rank 1}}
  %y = torch.operator "aten._softmax.default"(%x, %c3, %false) : (!torch.vtensor<[4],f32>, !torch.int, !torch.bool) -> !torch.vtensor<[4],f32>
  return
}

// -----

func.func @shapes_differ(%x: !torch.vtensor<[4],f32>, %y: !torch.vtensor<[5],f32>) {
  // expected-error @+1 {{cannot convert 'aten.mul.Tensor': cannot broadcast [5] to [4]}}
  %z = torch.operator "aten.mul.Tensor"(%x, %y) : (!torch.vtensor<[4],f32>, !torch.vtensor<[5],f32>) -> !torch.vtensor<[4],f32>
  return
}

// -----

func.func @elements_differ(%x: !torch.vtensor<[4],f32>) {
  %c5 = torch.constant.int 5
  %l5 = torch.prim.ListConstruct %c5 : (!torch.int) -> !torch.list<int>
  // expected-error @+1 {{cannot convert 'aten.view.default': cannot reshape [4] to [5]}}
  %y = torch.operator "aten.view.default"(%x, %l5) {aliases = [0]} : (!torch.vtensor<[4],f32>, !torch.list<int>) -> !torch.vtensor<[5],f32>
  return
}

// -----

func.func @reads_past_the_end(%x: !torch.vtensor<[4],f32>) {
  %y = torch.operator "aten.sin.default"(%x) : (!torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32>
  %c4 = torch.constant.int 4
  %l4 = torch.prim.ListConstruct %c4 : (!torch.int) -> !torch.list<int>
  %c1 = torch.constant.int 1
  %l1 = torch.prim.ListConstruct %c1 : (!torch.int) -> !torch.list<int>
  %c2 = torch.constant.int 2
  // expected-error @+1 {{cannot read outside the elements of a computed tensor}}
  %z = torch.operator "aten.as_strided.default"(%y, %l4, %l1, %c2) {aliases = [0]} : (!torch.vtensor<[4],f32>, !torch.list<int>, !torch.list<int>, !torch.int) -> !torch.vtensor<[4],f32>
  return
}

// -----

func.func @writes_into_gaps(%x: !torch.vtensor<[4],f32> {melt.layout = {strides = [2]}}, %y: !torch.vtensor<[4],f32>) {
  %c4 = torch.constant.int 4
  %l4 = torch.prim.ListConstruct %c4 : (!torch.int) -> !torch.list<int>
  %c1 = torch.constant.int 1
  %l1 = torch.prim.ListConstruct %c1 : (!torch.int) -> !torch.list<int>
  %c0 = torch.constant.int 0
  // expected-error @+1 {{cannot write outside the elements of an argument}}
  %z = torch.operator "aten.as_strided_scatter.default"(%x, %y, %l4, %l1, %c0) : (!torch.vtensor<[4],f32>, !torch.vtensor<[4],f32>, !torch.list<int>, !torch.list<int>, !torch.int) -> !torch.vtensor<[4],f32>
  return
}

// -----

// expected-error @+1 {{a result must be a tensor or a number}}
func.func @returns_text() -> !torch.str {
  %text = torch.constant.str "a"
  return %text : !torch.str
}
