"""The lit tests cover every operation and message. `make test` runs them with lit itself."""

import ast
import re
from pathlib import Path

from remelt.dialects import melt

ROOT = Path(__file__).parents[1]
LIT_TESTS = ROOT / "lit_tests"


def test_every_operation_is_round_tripped():
    checked = re.findall(
        r'CHECK.*?"(melt\.\w+)"', (LIT_TESTS / "dialects/round-trip.mlir").read_text()
    )
    assert set(checked) == {op.OPERATION_NAME for op in melt.Melt.operations}


def unexpected(messages):
    texts = (path.read_text() for path in LIT_TESTS.rglob("*.mlir"))
    expected = "\n".join(line for text in texts for line in re.findall("expected-error.*", text))
    return [message for message in messages if message not in expected]


def test_every_verifier_message_is_expected_somewhere():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "dialects/ops").glob("*.py"))
    calls = (node for tree in trees for node in ast.walk(tree) if is_check(node))
    messages = [longest_literal(call.args[1]) for call in calls]
    assert len(messages) > 30
    assert unexpected(messages) == []


def test_every_diagnostic_is_expected_somewhere():
    patterns = (
        "dialects/melt.py",
        "dialects/schema.py",
        "dialects/function_attributes.py",
        "dialects/torch_ir/reader.py",
        "dialects/torch_ir/serialize.py",
        "transforms/functionalize/*.py",
        "transforms/torch_to_melt/*.py",
    )
    source = "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    raised = re.findall(r'(?:message = |(?:Diagnostic|Unsupported|ValueError)\()f?"(.*?)"', source)
    messages = [max(re.split(r"\{.*?\}", message), key=len).strip("': ") for message in raised]
    assert len(messages) > 30
    assert unexpected(messages) == []


def is_check(node):
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") == "require"


def longest_literal(message):
    parts = message.values if isinstance(message, ast.JoinedStr) else [message]
    return max((part.value for part in parts if isinstance(part, ast.Constant)), key=len).strip()
