// Three matrix products are saved for a backward that needs one at a time.
// RUN: remelt-opt %s --partition=memory-budget=1 | filecheck %s --check-prefix=FAST
// RUN: remelt-opt %s --partition=memory-budget=0 | filecheck %s --check-prefix=SMALL
// RUN: not remelt-opt %s --partition=memory-budget=1KiB 2>&1 | filecheck %s --check-prefix=UNMET
// RUN: not remelt-opt %s --partition=memory-budget=lots 2>&1 | filecheck %s --check-prefix=BAD

// FAST-LABEL: func.func @backward
// FAST-NOT: aten.mm

// SMALL-LABEL: func.func @backward
// SMALL-NOT: aten.mm
// SMALL-COUNT-2: my.op
// SMALL-NEXT: aten.mm

// UNMET: error: a memory budget of 1.0 KiB cannot be met: the least that can is '{{[0-9]+}}B'
// BAD: error: memory budget 'lots' is neither a fraction from 0 to 1 nor a size

!m = tensor<256x256xf32>
!row = tensor<256x1xf32>
#operands = [{torch.operand = 0}, {torch.operand = 1}]

func.func @joint(%x: !m, %u: !m, %v: !m, %g: !m) -> (!row, !row, !row, !m) attributes {melt.forward_inputs = 3, melt.forward_outputs = 3} {
  %a = "melt.call"(%x, %x) {target = "aten.mm.default", args = #operands} : (!m, !m) -> !m
  %ya = "melt.reduce"(%a) {kind = "sum", axes = [1]} : (!m) -> !row
  %b = "melt.call"(%x, %u) {target = "aten.mm.default", args = #operands} : (!m, !m) -> !m
  %yb = "melt.reduce"(%b) {kind = "sum", axes = [1]} : (!m) -> !row
  %c = "melt.call"(%x, %v) {target = "aten.mm.default", args = #operands} : (!m, !m) -> !m
  %yc = "melt.reduce"(%c) {kind = "sum", axes = [1]} : (!m) -> !row
  %gc = "melt.elementwise"(%g, %c) {fn = "mul"} : (!m, !m) -> !m
  %dc = "melt.call"(%gc) {target = "my.op.default", args = [{torch.operand = 0}]} : (!m) -> !m
  %gb = "melt.elementwise"(%dc, %b) {fn = "mul"} : (!m, !m) -> !m
  %db = "melt.call"(%gb) {target = "my.op.default", args = [{torch.operand = 0}]} : (!m) -> !m
  %ga = "melt.elementwise"(%db, %a) {fn = "mul"} : (!m, !m) -> !m
  return %ya, %yb, %yc, %ga : !row, !row, !row, !m
}
