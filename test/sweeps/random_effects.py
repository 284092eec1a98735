"""Seeded random training steps, with effects inside the compiled code and around it.

    python -m sweeps.random_effects FIRST COUNT     a long run, which prints each failure

A program draws, writes, assigns to `.data` and may fail halfway. Its caller then changes what
eager has not saved, leaves some results unused, watches others, and may differentiate twice.
"""

import contextlib
import logging
import random
import sys
import traceback
from collections import Counter
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

from remelt.pipelines import compiler

from support.compiled import Compiled, assert_close

ARGUMENTS = ("x", "w", "bias", "state", "p")
VALUES = [
    "{a}.sin()",
    "({a} * 0.5).tanh()",
    "{a} + {b}",
    "{a} * {b}",
    "({a} + {b}).relu()",
    "({a} * 2).cos() - {b}",
    "{a}.softmax(-1)",
    "{a} - {b}.mean(0)",
    "{a} @ {b}.t() @ {a} / 999",
    "{a}.detach() * 1.5",
    "F.dropout({a}, 0.25)",
    "{a} * torch.rand_like({b})",
    "{a} + torch.randn(1, dtype=torch.float64)",
    "{a}.index_select(0, rows)",
]
STATEMENTS = [
    "state.add_({a}.detach() * 0.5)",
    "state.data = state * 0.5 + {a}.detach()",
    "p.data = p.data - 0.1 * {a}.data",
    "p.data.clamp_(-0.5, 0.5)",
    "p.data -= 0.1 * {a}.data",
    "state.data, bias.data = bias.data, state.data",
    "torch.rand(3)",
    "{a}.index_select(0, rows)",
]


@dataclass(frozen=True)
class Step:
    seed: int
    source: str
    shape: tuple[int, int]
    has_bad_index: bool
    used: list[int]  # results
    watched: list[int]
    order: int  # of the derivative
    changed: tuple[int, ...] = ()  # among the arguments and then the results

    def define(self):
        names = {"torch": torch, "F": F}
        exec(compile(self.source, f"<effects {self.seed}>", "exec"), names)
        return names["program"]

    def observe(self, fn, is_versioned=False):
        """With `is_versioned`, autograd raises if it has saved what the caller changes."""
        torch.manual_seed(self.seed)
        x, w, bias, state, p = torch.randn(5, *self.shape, dtype=torch.float64).unbind()
        leaves = [
            x.clone().requires_grad_(),
            w.clone().requires_grad_(),
            torch.nn.Parameter(p.clone()),
        ]
        args = [leaves[0] * 1, leaves[1], bias.clone(), state.clone(), leaves[2]]
        rows = torch.randint(self.shape[0], self.shape[:1]) + self.shape[0] * self.has_bad_index
        try:
            results = fn(*args, rows)
        except (IndexError, RuntimeError) as error:
            if "out of" not in str(error):
                raise
            return args, torch.rand(3)
        seen = [each.detach().clone() for each in (*args, *results)]
        for each in ([*args, *results][i] for i in self.changed):
            (each.detach() if is_versioned else each.data).mul_(-2)
        watched = [results[i] for i in self.watched if results[i].requires_grad]
        for each in watched:
            each.retain_grad()
        loss = sum((results[i] * torch.randn(self.shape)).sum() for i in self.used)
        for _ in range(self.order - 1):
            if getattr(loss, "requires_grad", False):
                found = torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)
                loss = sum(each.sin().sum() for each in found if each is not None)
        if getattr(loss, "requires_grad", False):
            loss.backward()
        return seen, [each.grad for each in (*leaves, *watched)], args, torch.rand(3)


def generate(seed):
    rng = random.Random(seed)
    while True:
        names, lines = list(ARGUMENTS), []
        for _ in range(rng.randint(3, 10)):
            operands = {"a": rng.choice(names[-3:]), "b": rng.choice(names)}
            if rng.random() < 0.25:
                lines.append(rng.choice(STATEMENTS).format(**operands))
            else:
                names.append(f"v{len(names)}")
                lines.append(f"{names[-1]} = {rng.choice(VALUES).format(**operands)}")
        computed = names[len(ARGUMENTS) :]
        results = rng.sample(computed, min(len(computed), 3))
        lines.append(f"return [{', '.join(results)}]")
        source = "\n    ".join([f"def program({', '.join(ARGUMENTS)}, rows):", *lines])
        positions, order = range(len(results)), rng.choice([1, 1, 2])
        used = [i for i in positions if rng.random() < 0.7]
        watched = [i for i in positions if order == 1 and rng.random() < 0.15]
        step = Step(
            seed, source, rng.choice([(3, 4), (40, 70)]), rng.random() < 0.15, used, watched, order
        )
        if used and _is_legal(step):
            break
    for i in range(len(ARGUMENTS) + len(results)):
        bolder = replace(step, changed=(*step.changed, i))
        is_embedding = i == ARGUMENTS.index("p") and "p.index_select" in source  # a stated limit
        if rng.random() < 0.7 and not is_embedding and _is_legal(bolder):
            step = bolder
    return step


def _is_legal(step):
    with contextlib.suppress(RuntimeError):
        return bool(step.observe(step.define(), is_versioned=True))
    return False


def check_seed(seed):
    step = generate(seed)
    torch._dynamo.reset()
    compiled = Compiled(step.define(), dynamic=seed % 4 == 3)
    try:
        got, expected = (pytree.tree_leaves(step.observe(fn)) for fn in (compiled, step.define()))
        for ours, theirs in zip(got, expected, strict=True):
            assert_close(ours, theirs)
    except Exception as error:
        error.add_note(f"{replace(step, source='')}\n{step.source}")
        raise
    return compiled.report


def main(first, count):
    compiler.VERIFY = True
    logging.disable(logging.WARNING)
    failures, fallbacks = 0, Counter()
    for seed in range(int(first), int(first) + int(count)):
        try:
            fallbacks.update({fallback.op for fallback in check_seed(seed).fallbacks})
        except Exception:
            failures += 1
            print(f"seed {seed}: {traceback.format_exc(-2)}", flush=True)
    for op, programs in fallbacks.most_common():
        print(f"{programs} fell back for {op}")
    print(f"{failures} of {count} programs failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
