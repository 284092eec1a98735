"""The transcendental functions keep their error bounds and give the same bits at any width."""

import re
from functools import partial

import pytest
import torch

from remelt.codegen import targets
from remelt.codegen.emission import llvm, ptx
from remelt.codegen.emitter import casts, functions
from remelt.codegen.math import exponential
from remelt.dialects import dtypes
from remelt.dialects.table import FUNCTIONS

from support import accuracy, lanewise

INLINE = [(name, torch.float32) for name in accuracy.BOUNDS] + [
    (name, torch.float64) for name, bound in accuracy.BOUNDS.items() if bound.double
]


def limit(name, dtype):
    bound = accuracy.BOUNDS[name]
    return bound.single if dtype == torch.float32 else bound.double


@pytest.mark.parametrize(("name", "dtype"), INLINE, ids=str)
def test_error_is_bounded_and_independent_of_width(name, dtype):
    args = accuracy.arguments(name, dtype, 30_000)
    body = partial(functions.apply, name)
    scalar = lanewise.run(body, *args, width=1)
    assert accuracy.errors(name, scalar, args).max() <= limit(name, dtype)
    lanewise.assert_identical(lanewise.run(body, *args, width=64 // dtype.itemsize), scalar)


@pytest.mark.parametrize("name", ["exp", "erf", "log", "sin", "pow"])
@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v3"])
def test_every_cpu_gives_the_same_bits(name, cpu):
    lanewise.require(cpu)
    args, body = accuracy.arguments(name, torch.float32, 3000), partial(functions.apply, name)
    other = lanewise.run(body, *args, width=8, target=f"cpu:{cpu}")
    lanewise.assert_identical(other, lanewise.run(body, *args))


@pytest.mark.parametrize("name", [n for n, bound in accuracy.BOUNDS.items() if not bound.double])
def test_f64_library_functions_match_eager(name):
    args = [x.clamp(-700, 700) for x in accuracy.arguments(name, torch.float64, 3000)]
    got = lanewise.run(partial(functions.apply, name), *args, width=4)
    expected = getattr(torch, name)(*args)
    torch.testing.assert_close(got, expected, rtol=1e-15, atol=1e-307, equal_nan=True)


def test_whole_results_are_exact():
    bases, exponents = torch.cartesian_prod(torch.arange(-64.0, 65), torch.arange(25.0)).T
    exact = bases.double() ** exponents.double()
    fits = exact.abs() <= 2**24
    got = lanewise.run(partial(functions.apply, "pow"), bases[fits], exponents[fits])
    assert torch.equal(got.double(), exact[fits])
    for name, base, whole in ("log2", 2, range(-149, 128)), ("log10", 10, range(11)):
        powers = torch.tensor([float(base) ** k for k in whole])
        assert lanewise.run(partial(functions.apply, name), powers).tolist() == list(whole)


@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid"])
def test_saturating_functions_reach_one_and_never_pass_it(name):
    x = torch.cat([torch.linspace(2, 20, 100_000), torch.tensor([1e30, torch.inf])])
    got = lanewise.run(partial(functions.apply, name), x)
    assert got.max() == 1 and (got[-3:] == 1).all()


@pytest.mark.parametrize("name", [*accuracy.BOUNDS, "fmod", "remainder"])
def test_f32_calls_nothing_and_needs_no_f64(name):
    inputs = [dtypes.F32] * FUNCTIONS[name].arity
    for text in "cuda:sm_75", "cpu:neoverse-n1":
        target = targets.resolve(text)
        llvm_ir, _ = lanewise.build(partial(functions.apply, name), inputs, 4, target)
        assert not re.search(r"declare .* @(?!llvm\.)|double", llvm_ir)
        code = (ptx.emit_ptx if target.is_gpu else llvm.emit_assembly)(llvm_ir, target)
        assert not re.search(r"^\s+(call|bl)\b", code, re.MULTILINE)


@pytest.mark.parametrize("name", ["exp", "exp2", "sigmoid", "tanh"])
def test_gpu_forms_given_an_exact_special_function_unit(name, monkeypatch):
    """Runs on the CPU, so it bounds the formulas' error and not the hardware's."""

    def exact(instruction, x):
        if "rcp" in instruction:
            return 1 / x
        return casts.cast(functions.apply("exp2", casts.cast(x, dtypes.F64)), dtypes.F32)

    monkeypatch.setattr(exponential, "_approximate", exact)
    monkeypatch.setattr(exponential, "_has_special_unit", lambda x: x.dtype is dtypes.F32)
    assert accuracy.worst_error(name, torch.float32, 200_000) <= limit(name, torch.float32)
