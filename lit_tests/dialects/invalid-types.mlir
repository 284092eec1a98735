// RUN: remelt-opt %s --split-input-file --verify-diagnostics

// Each message about a type or an attribute.

func.func @unknown_element() {
  // expected-error @+1 {{is not a ranked tensor of a type that torch has}}
  %0 = "melt.empty"() : () -> tensor<4xi7>
  return
}

// -----

func.func @unknown_encoding() {
  // expected-error @+1 {{may hold only 'sizes', 'strides' and 'device'}}
  %0 = "melt.empty"() : () -> tensor<4xf32, "sparse">
  return
}

// -----

func.func @unnamed_size() {
  // expected-error @+1 {{must name its dynamic sizes}}
  %0 = "melt.empty"() : () -> tensor<?xf32>
  return
}

// -----

func.func @too_few_strides() {
  // expected-error @+1 {{needs one size and one stride for each axis}}
  %0 = "melt.empty"() : () -> tensor<4xf32, {strides = []}>
  return
}

// -----

func.func @contradiction() {
  // expected-error @+1 {{contradict its shape}}
  %0 = "melt.empty"() : () -> tensor<4xf32, {sizes = [5]}>
  return
}

// -----

func.func @negative_stride() {
  // expected-error @+1 {{has a negative size or stride}}
  %0 = "melt.empty"() : () -> tensor<4xf32, {strides = [-1]}>
  return
}

// -----

func.func @float_size() {
  // expected-error @+1 {{1.5 is not a size}}
  %0 = "melt.empty"() : () -> tensor<?xf32, {sizes = [1.5]}>
  return
}

// -----

func.func @sizes_are_no_list() {
  // expected-error @+1 {{4 is not a list of sizes}}
  %0 = "melt.empty"() : () -> tensor<?xf32, {sizes = 4}>
  return
}

// -----

func.func @code_as_size() {
  // expected-error @+1 {{'open(s0)' is not a size expression}}
  %0 = "melt.empty"() : () -> tensor<?xf32, {sizes = ["open(s0)"]}>
  return
}

// -----

func.func @division_by_zero() {
  // expected-error @+1 {{size expression divides by zero}}
  %0 = "melt.empty"() : () -> tensor<?xf32, {sizes = ["s0 % 0"]}>
  return
}

// -----

func.func @too_many_terms() {
  // expected-error @+1 {{size expression has more than 2000 terms}}
  %0 = "melt.empty"() : () -> tensor<?xf32, {sizes = ["(a+b+c+d+e+f+g+h)*(a+b+c+d+e+f+g+h)*(a+b+c+d+e+f+g+h)*(a+b+c+d+e+f+g+h)*(a+b+c+d+e+f+g+h)*(a+b+c+d+e+f+g+h)"]}>
  return
}

// -----

func.func @dense_attribute() {
  // expected-error @+1 {{is not a number, string, list or dictionary}}
  %0 = "melt.constant"() {value = dense<0.0> : tensor<4xf32>} : () -> tensor<4xf32>
  return
}

// -----

func.func @bytes_as_text() {
  // expected-error @+1 {{is not UTF-8 text}}
  %0 = "melt.global"() {key = "\FF"} : () -> tensor<4xf32>
  return
}

// -----

!there = tensor<4xf32, {device = "cuda:1"}>
func.func @kernels_stay_on_their_device(%x: !there) {
  // expected-error @+1 {{cannot compute on a tensor on 'cuda:1'}}
  %0 = "melt.elementwise"(%x) {fn = "neg"} : (!there) -> !there
  return
}
