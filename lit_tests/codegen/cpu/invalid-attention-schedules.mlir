// RUN: remelt-opt %s --split-input-file --lower-kernels --verify-diagnostics

// Schedules from which no right code for attention can be built.

!t = tensor<64x64xf32>
!m = tensor<64x64xi1>
func.func @part_of_a_vector(%x: !t, %y: !t) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{'nests[0].score_tile' is [4, 20], but a vector has 8 columns}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.attention"(%a, %a, %a) ({ ^bb0(%s: !t):
      %true = "melt.constant"() {value = true} : () -> !m
      "melt.yield"(%true, %s) : (!m, !t) -> ()
    }) {scores = 1, sums = ["keys"]} : (!t, !t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "attention", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], queries = 24, keys = 48, item_queries = 48,
      score_tile = [4, 20], sum_tile = [6, 16],
      packing = [{placement = "direct"}, {placement = "panels"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
!m = tensor<64x64xi1>
func.func @too_many_sums(%x: !t, %y: !t) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{'nests[0].sum_tile' is [24, 32], but that is over 64 sums}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.attention"(%a, %a, %a) ({ ^bb0(%s: !t):
      %true = "melt.constant"() {value = true} : () -> !m
      "melt.yield"(%true, %s) : (!m, !t) -> ()
    }) {scores = 1, sums = ["keys"]} : (!t, !t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "attention", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], queries = 24, keys = 48, item_queries = 48,
      score_tile = [4, 24], sum_tile = [24, 32],
      packing = [{placement = "direct"}, {placement = "panels"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
!m = tensor<64x64xi1>
func.func @rows_across_a_skip(%x: !t, %y: !t) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{its rows must divide the scores' columns}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.attention"(%a, %a, %a) ({ ^bb0(%s: !t):
      %true = "melt.constant"() {value = true} : () -> !m
      "melt.yield"(%true, %s) : (!m, !t) -> ()
    }) {scores = 1, sums = ["keys"]} : (!t, !t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "attention", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], queries = 24, keys = 48, item_queries = 48,
      score_tile = [4, 24], sum_tile = [5, 16],
      packing = [{placement = "direct"}, {placement = "panels"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
!m = tensor<64x64xi1>
func.func @uneven_block(%x: !t, %y: !t) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{'nests[0].keys' is 40, but must be a multiple of 24}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.attention"(%a, %a, %a) ({ ^bb0(%s: !t):
      %true = "melt.constant"() {value = true} : () -> !m
      "melt.yield"(%true, %s) : (!m, !t) -> ()
    }) {scores = 1, sums = ["keys"]} : (!t, !t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "attention", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], queries = 24, keys = 40, item_queries = 48,
      score_tile = [4, 24], sum_tile = [6, 16],
      packing = [{placement = "direct"}, {placement = "panels"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}

// -----

!t = tensor<64x64xf32>
!m = tensor<64x64xi1>
func.func @placement(%x: !t, %y: !t) attributes {melt.target = "cpu:znver3", melt.vector_bits = 256} {
  // expected-error @below {{'nests[0].packing[1].placement' is 'direct', but must be one of ['panels', 'transposed']}}
  %0 = "melt.fusion"(%x, %y) ({ ^bb0(%a: !t):
    %r = "melt.attention"(%a, %a, %a) ({ ^bb0(%s: !t):
      %true = "melt.constant"() {value = true} : () -> !m
      "melt.yield"(%true, %s) : (!m, !t) -> ()
    }) {scores = 1, sums = ["keys"]} : (!t, !t, !t) -> !t
    "melt.yield"(%r) : (!t) -> ()
  }) {schedule = {shares = 1, parallel_work = 0, nests = [{kind = "attention", index_width = 64,
      loops = ["m: parallel 64", "n: parallel 64"], queries = 24, keys = 48, item_queries = 48,
      score_tile = [4, 24], sum_tile = [6, 16],
      packing = [{placement = "direct"}, {placement = "direct"}, {placement = "panels"}]}]}}
    : (!t, !t) -> !t
  return
}
