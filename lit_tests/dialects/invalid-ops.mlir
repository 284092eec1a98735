// RUN: remelt-opt %s --split-input-file --verify-diagnostics

// Each message of the verifiers of operations without regions.

func.func @shapes_differ(%a: tensor<4xf32>) {
  // expected-error @+1 {{'melt.cast' op needs one shape, but has [f32[4], f32[2, 4]]}}
  %0 = "melt.cast"(%a) : (tensor<4xf32>) -> tensor<2x4xf32>
  return
}

// -----

func.func @element_types_differ(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs one element type, but has [f32[4], i64[4]]}}
  %0 = "melt.place"(%a) : (tensor<4xf32>) -> tensor<4xi64>
  return
}

// -----

func.func @foreign_type(%a: tensor<4xf32>) {
  // expected-error @+1 {{cannot compute on complex<f32>}}
  %0 = "melt.cast"(%a) : (tensor<4xf32>) -> tensor<4xcomplex<f32>>
  return
}

// -----

func.func @float_in_integer() {
  // expected-error @+1 {{cannot hold 1.5 in i64}}
  %0 = "melt.constant"() {value = 1.5} : () -> tensor<4xi64>
  return
}

// -----

func.func @string_constant() {
  // expected-error @+1 {{needs 'value' to be a number, not 'one'}}
  %0 = "melt.constant"() {value = "one"} : () -> tensor<4xf32>
  return
}

// -----

func.func @float_iota() {
  // expected-error @+1 {{needs an integer result}}
  %0 = "melt.iota"() {expr = "d0"} : () -> tensor<4xf32>
  return
}

// -----

func.func @iota_beyond_rank() {
  // expected-error @+1 {{uses 'd1', but iterates over 1 axes}}
  %0 = "melt.iota"() {expr = "d1"} : () -> tensor<4xi64>
  return
}

// -----

func.func @unknown_function(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs 'fn' to be an elementwise function, not 'frob'}}
  %0 = "melt.elementwise"(%a) {fn = "frob"} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @wrong_arity() {
  // expected-error @+1 {{'add' takes 2 operands}}
  %0 = "melt.elementwise"() {fn = "add"} : () -> tensor<4xf32>
  return
}

// -----

func.func @float_condition(%a: tensor<4xf32>, %b: tensor<4xf32>, %c: tensor<4xf32>) {
  // expected-error @+1 {{'where' needs an i1 condition}}
  %0 = "melt.elementwise"(%a, %b, %c) {fn = "where"} : (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @integer_exp(%a: tensor<4xi64>) {
  // expected-error @+1 {{'exp' is not defined on i64}}
  %0 = "melt.elementwise"(%a) {fn = "exp"} : (tensor<4xi64>) -> tensor<4xi64>
  return
}

// -----

func.func @bitcast_width(%a: tensor<4xf32>) {
  // expected-error @+1 {{cannot change the width}}
  %0 = "melt.bitcast"(%a) : (tensor<4xf32>) -> tensor<4xi64>
  return
}

// -----

func.func @seed_is_no_scalar(%a: tensor<4xi64>) {
  // expected-error @+1 {{needs a tensor<i64> seed}}
  %0 = "melt.random"(%a) {stream = 0} : (tensor<4xi64>) -> tensor<4xf32>
  return
}

// -----

func.func @state_is_short(%a: tensor<2xi64>) {
  // expected-error @+1 {{takes tensor<5xi64>, and gives ui32}}
  %0 = "melt.philox"(%a) {position = "d0"} : (tensor<2xi64>) -> tensor<4xui32>
  return
}

// -----

func.func @random_integers(%a: tensor<i64>) {
  // expected-error @+1 {{gives f32 or f64}}
  %0 = "melt.random"(%a) {stream = 0} : (tensor<i64>) -> tensor<4xi64>
  return
}

// -----

func.func @short_map(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs a map with 2 entries}}
  %0 = "melt.view"(%a) {map = ["d0"]} : (tensor<2x4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @view_out_of_bounds(%a: tensor<4xf32>) {
  // expected-error @+1 {{index 'd0 + 1' leaves an axis of size 4}}
  %0 = "melt.view"(%a) {map = ["d0 + 1"]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @reshape_count(%a: tensor<4xf32>) {
  // expected-error @+1 {{cannot change the number of elements}}
  %0 = "melt.reshape"(%a) : (tensor<4xf32>) -> tensor<2x4xf32>
  return
}

// -----

func.func @pad_value(%a: tensor<4xi64>) {
  // expected-error @+1 {{cannot hold 0.5 in i64}}
  %0 = "melt.pad"(%a) {map = ["d0"], value = 0.5} : (tensor<4xi64>) -> tensor<4xi64>
  return
}

// -----

func.func @concat_nothing() {
  // expected-error @+1 {{needs operands and a valid axis}}
  %0 = "melt.concat"() {axis = 0} : () -> tensor<4xf32>
  return
}

// -----

func.func @concat_shapes(%a: tensor<2x4xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{needs shapes that differ only along axis 0}}
  %0 = "melt.concat"(%a, %b) {axis = 0} : (tensor<2x4xf32>, tensor<4xf32>) -> tensor<2x4xf32>
  return
}

// -----

func.func @concat_length(%a: tensor<4xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{needs a result as long as its operands}}
  %0 = "melt.concat"(%a, %b) {axis = 0} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @gather_nothing() {
  // expected-error @+1 {{needs the operand 'source'}}
  %0 = "melt.gather"() {map = []} : () -> tensor<4xf32>
  return
}

// -----

func.func @float_indices(%a: tensor<4xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{needs integer indices}}
  %0 = "melt.gather"(%a, %b) {map = ["i0"]} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @missing_index(%a: tensor<4xf32>, %b: tensor<4xi64>) {
  // expected-error @+1 {{uses 'i1'}}
  %0 = "melt.gather"(%a, %b) {map = ["i1"]} : (tensor<4xf32>, tensor<4xi64>) -> tensor<4xf32>
  return
}

// -----

func.func @scatter_nothing(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs the operand 'source'}}
  %0 = "melt.scatter"(%a) {map = ["d0"], combine = "set"} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @scatter_combine(%a: tensor<4xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{not 'div'}}
  %0 = "melt.scatter"(%a, %b) {map = ["d0"], combine = "div"} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @unknown_kind(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs 'kind' to be a kind of reduction, not 'median'}}
  %0 = "melt.reduce"(%a) {kind = "median", axes = [0]} : (tensor<4xf32>) -> tensor<1xf32>
  return
}

// -----

func.func @no_results(%a: tensor<4xf32>) {
  // expected-error @+1 {{'sum' gives ('sum',)}}
  "melt.reduce"(%a) {kind = "sum", axes = [0]} : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @bool_sum(%a: tensor<4xi1>) {
  // expected-error @+1 {{'sum' is not defined on i1}}
  %0 = "melt.reduce"(%a) {kind = "sum", axes = [0]} : (tensor<4xi1>) -> tensor<1xi1>
  return
}

// -----

func.func @narrow_sum(%a: tensor<4xf16>) {
  // expected-error @+1 {{'sum' accumulates in f32 or f64: cast first}}
  %0 = "melt.reduce"(%a) {kind = "sum", axes = [0]} : (tensor<4xf16>) -> tensor<1xf16>
  return
}

// -----

func.func @repeated_axis(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs distinct 'axes' below 1}}
  %0 = "melt.reduce"(%a) {kind = "sum", axes = [0, 0]} : (tensor<4xf32>) -> tensor<1xf32>
  return
}

// -----

func.func @axis_not_folded(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs results of shape [1]}}
  %0 = "melt.reduce"(%a) {kind = "sum", axes = [0]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @size_without_expression() {
  // expected-error @+1 {{needs a size in its type}}
  %0 = "melt.size"() : () -> !melt.object<"">
  return
}

// -----

func.func @kwargs_list() {
  // expected-error @+1 {{needs 'kwargs' to be a dictionary}}
  "melt.call"() {target = "aten.t.default", args = [], kwargs = [1]} : () -> ()
  return
}

// -----

func.func @missing_operand(%a: tensor<4xf32>) {
  // expected-error @+1 {{has no operand 1}}
  "melt.call"(%a) {target = "aten.t.default", args = [{torch.operand = 1}]} : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @numeric_size() {
  // expected-error @+1 {{needs each 'torch.size' to be a string}}
  "melt.call"() {target = "aten.t.default", args = [{torch.size = 1}]} : () -> ()
  return
}

// -----

func.func @writes_nothing(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs distinct 'writes' below 1}}
  %0 = "melt.call"(%a) {target = "aten.t.default", args = [], writes = [1]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @write_without_result(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs a result for each operand that it writes}}
  "melt.call"(%a) {target = "aten.t.default", args = [], writes = [0]} : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @results_text() {
  // expected-error @+1 {{needs 'results' to be a list of positions, not 'all'}}
  %0 = "melt.call"() {target = "aten.t.default", args = [], results = "all"} : () -> tensor<4xf32>
  return
}

// -----

func.func @unknown_effects() {
  // expected-error @+1 {{needs 'effects' to be 'random' or 'ordered'}}
  "melt.call"() {target = "aten.t.default", args = [], effects} : () -> ()
  return
}

// -----

func.func @unknown_phase(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs 'phase' to be 'forward' or 'backward'}}
  %0 = "melt.cast"(%a) {phase = "sideways"} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @unknown_recompute(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs 'recompute' to be 'must' or 'never'}}
  %0 = "melt.cast"(%a) {recompute = [1]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @reuses_two(%a: tensor<4xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{has 2 operands, but takes at most 1}}
  %0 = "melt.empty"(%a, %b) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @no_destination() {
  // expected-error @+1 {{lacks destinations}}
  %0 = "melt.launch"() {kernel = "k", sizes = []} : () -> tensor<4xf32>
  return
}

// -----

func.func @no_operand() {
  // expected-error @+1 {{needs the operand 'input'}}
  %0 = "melt.cast"() : () -> tensor<4xf32>
  return
}

// -----

func.func @no_attribute(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs the attribute 'fn'}}
  %0 = "melt.elementwise"(%a) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @attribute_of_another_kind(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs 'fn' to be an elementwise function, not 1}}
  %0 = "melt.elementwise"(%a) {fn = 1} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @object_among_tensors(%a: tensor<4xf32>, %b: !melt.object<"">) {
  // expected-error @+1 {{works on tensors only}}
  "melt.launch"(%a, %b) {kernel = "k", sizes = []} : (tensor<4xf32>, !melt.object<"">) -> ()
  return
}

// -----

func.func @reserved_attribute() {
  // expected-error @+1 {{has the reserved attribute 'melt.hidden_types'}}
  "melt.free"() {melt.hidden_types = 1} : () -> ()
  return
}

// -----

func.func @pack_floats(%x: tensor<8xf32>) {
  // expected-error @+1 {{needs a vector of i1}}
  %0 = "melt.pack_bits"(%x) : (tensor<8xf32>) -> tensor<1xui8>
  return
}

// -----

func.func @unpack_too_many(%x: tensor<1xui8>) {
  // expected-error @+1 {{needs a ui8 for every 8 bits}}
  %0 = "melt.unpack_bits"(%x) : (tensor<1xui8>) -> tensor<9xi1>
  return
}

// -----

func.func @threshold_above_one() {
  // expected-error @+1 {{needs 'threshold' to be an integer from 0 to 9007199254740992, not 9007199254740993}}
  %0 = "melt.draw"() {count = 8, threshold = 9007199254740993} : () -> tensor<1xui8>
  return
}

// -----

func.func @draw_with_two_destinations(%a: tensor<4xui32>) {
  // expected-error @+1 {{has 2 operands, but takes at most 1}}
  %0 = "melt.draw"(%a, %a) {count = 4} : (tensor<4xui32>, tensor<4xui32>) -> tensor<4xui32>
  return
}

// -----

func.func @mask_of_the_wrong_length() {
  // expected-error @+1 {{needs a dense result of type ui8[2]}}
  %0 = "melt.draw"() {count = 9, threshold = 5} : () -> tensor<1xui8>
  return
}

// -----

func.func @out_is_no_operand(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{needs 'out' to be a 'torch.operand'}}
  %0 = "melt.call"(%x) {target = "aten.mm.out", args = [{torch.operand = 0}, {torch.operand = 0}], kwargs = {out = 1}} : (tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @offset_alone() {
  // expected-error @+1 {{needs an arena beside its 'offset'}}
  %0 = "melt.empty"() {offset = 64} : () -> tensor<4xf32>
  return
}

// -----

func.func @scan_along_nothing(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs a valid axis}}
  %0 = "melt.scan"(%a) {kind = "sum", axis = 1} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @narrow_scan(%a: tensor<4xbf16>) {
  // expected-error @+1 {{does not accumulate in bf16: cast first}}
  %0 = "melt.scan"(%a) {kind = "sum", axis = 0} : (tensor<4xbf16>) -> tensor<4xbf16>
  return
}

// -----

!t = tensor<4xi1>
func.func @product_of_bools(%a: !t) {
  // expected-error @+1 {{can only set or add bools}}
  %0 = "melt.scatter"(%a, %a) {map = ["d0"], combine = "mul"} : (!t, !t) -> !t
  return
}
