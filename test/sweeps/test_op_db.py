"""A seeded slice of PyTorch's operator database; `benchmarks/op_db.py` runs all of it."""

import json
import os
import random
import sys

import op_db
import pytest
import torch

from remelt.transforms.torch_to_melt import rules

OPS = {op.full_name: op for op in op_db.database.op_db}
USABLE = [name for name in sorted(OPS) if not op_db.lookup(op_db.EXCLUDED, name)]
CORE = [name for name in USABLE if op_db.family(OPS[name]) != "other"]
QUICK = op_db.Settings(samples=2)


@pytest.fixture(autouse=True)
def quiet():
    with op_db.quiet():
        yield


@pytest.mark.sampled
@pytest.mark.parametrize("name", random.Random(0).sample(USABLE, 40))
def test_conversion_agrees_with_eager(name):
    assert op_db.check(OPS[name], QUICK).failures == []


@pytest.mark.sampled
@pytest.mark.parametrize("name", [*random.Random(1).sample(CORE, 6), "addmv"])
def test_kernels_agree_with_eager(name):
    outcome = op_db.check(OPS[name], op_db.Settings("cpu", ("f32", "bf16"), samples=1))
    assert outcome.failures == []


def test_every_exclusion_names_an_operator():
    for table in (op_db.EXCLUDED, op_db.UNDEFINED):
        for pattern in " ".join(table).split():
            assert any(op_db.matches(name, [pattern]) for name in OPS), pattern


@pytest.mark.parametrize("broken", ["sin", "cos"], ids=["value", "gradient"])
def test_wrong_rule_is_found(broken, monkeypatch):
    monkeypatch.setitem(rules.RULES, broken, rules.RULES["tanh"])
    outcome = op_db.check(OPS["sin"], op_db.Settings(dtypes=("f32", "bf16"), samples=1))
    assert {failure.split()[0] for failure in outcome.failures} == {"f32", "bf16"}


def test_missing_rule_is_counted_as_a_call(monkeypatch):
    monkeypatch.delitem(rules.RULES, "sin")
    outcome = op_db.check(OPS["sin"], QUICK)
    assert (outcome.calls, outcome.failures) == (["aten.sin.default"], [])


def test_crash_costs_one_operator_and_a_second_run_continues(monkeypatch, tmp_path, capsys):
    log, threads = tmp_path / "log", torch.get_num_threads()
    quick = "--samples=1", "--target=reference"

    def sweep(*arguments):
        monkeypatch.setattr(sys, "argv", ["op_db", *quick, f"--log={log}", *arguments])
        try:
            return op_db.main()
        finally:
            torch.set_num_threads(threads)

    with monkeypatch.context() as patch:
        patch.setitem(rules.RULES, "floor", lambda *_: os._exit(7))
        assert sweep("floor", "ceil") == 1
    assert "FAIL floor: the process ended with status 7" in capsys.readouterr().out
    assert sweep("floor", "ceil") == 1
    assert sweep("floor", "ceil", "--retry") == 0
    names = [json.loads(line)["name"] for line in log.read_text().split("\n") if line]
    assert sorted(names) == ["ceil", "floor", "floor"]
