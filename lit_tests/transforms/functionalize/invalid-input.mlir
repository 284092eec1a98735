// RUN: remelt-opt %s --functionalize --split-input-file --verify-diagnostics

// Each message of the reader of the `torch` dialect.

func.func @layout_is_a_number(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{a layout must be a dictionary}}
  %y = torch.operator "aten.sin.default"(%x) {layouts = [3]} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// -----

// expected-error @+1 {{'!torch.tensor' is not a tensor of known rank and element type}}
func.func @unknown_rank(%x: !torch.tensor) {
  return
}

// -----

// expected-error @+1 {{needs a layout that names its dynamic sizes}}
func.func @unnamed_size(%x: !torch.tensor<[?],f32>) {
  return
}

// -----

// expected-error @+1 {{needs one size and one stride for each axis}}
func.func @too_many_strides(%x: !torch.tensor<[4],f32> {melt.layout = {strides = [1, 1]}}) {
  return
}

// -----

// expected-error @+1 {{contradicts its shape}}
func.func @other_size(%x: !torch.tensor<[4],f32> {melt.layout = {sizes = [5]}}) {
  return
}

// -----

// expected-error @+1 {{has a negative size or stride}}
func.func @negative_stride(%x: !torch.tensor<[4],f32> {melt.layout = {strides = [-1]}}) {
  return
}

// -----

func.func @writes_to_nothing(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{'writes' must list tensor operands}}
  %y = torch.operator "aten.sin.default"(%x) {writes = [1]} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// -----

func.func @aliases_nothing(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{'aliases' must list tensor operands, or -1}}
  %y = torch.operator "aten.sin.default"(%x) {aliases = [2]} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// -----

func.func @too_many_aliases(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{'aliases' needs one entry for each result}}
  %y = torch.operator "aten.sin.default"(%x) {aliases = [0, 0]} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// -----

func.func @number_aliases(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{only a tensor can alias an operand}}
  %y = torch.operator "aten.sin.default"(%x) {aliases = [0]} : (!torch.tensor<[4],f32>) -> !torch.int
  return
}

// -----

func.func @update_is_lost(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{'updates' needs one result for each tensor that it lists}}
  torch.operator "demo.bump.default"(%x) {updates = [0]} : (!torch.tensor<[4],f32>) -> ()
  return
}

// -----

func.func @keyword_is_a_number(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{needs 'keywords' to be a list of strings, not (0,)}}
  %y = torch.operator "aten.sin.default"(%x) {keywords = [0]} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// -----

func.func @too_many_keywords(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{there are more 'keywords' than operands}}
  %y = torch.operator "aten.sin.default"(%x) {keywords = ["a", "b"]} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// -----

func.func @pure_is_a_number(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{needs 'pure' to be a string, not 1}}
  %y = torch.operator "aten.sin.default"(%x) {pure = 1} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// -----

func.func @unknown_pure_type(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{needs 'pure_type' to be an element type, not 'f31'}}
  %y = torch.operator "aten.sin.default"(%x) {pure_type = "f31"} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// -----

func.func @too_few_layouts(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{'layouts' needs one entry for each result}}
  %y = torch.operator "aten.sin.default"(%x) {layouts = []} : (!torch.tensor<[4],f32>) -> !torch.tensor<[4],f32>
  return
}

// -----

func.func @other_dialect(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{expected a 'torch' operation without regions, found 'arith.constant'}}
  %y = arith.constant 1 : i64
  return
}

// -----

func.func @literal_without_result(%x: !torch.tensor<[4],f32>) {
  // expected-error @+1 {{a literal has one result}}
  torch.operator "remelt.literal"() {value = 1} : () -> ()
  return
}

// -----

// expected-error @+1 {{expected a function of one block}}
func.func @branches(%x: !torch.tensor<[4],f32>) {
  cf.br ^next
^next:
  func.return
}
