"""Whatever our parsers are given, they read it or refuse it with their own error.

REMELT_FUZZ_RUNS=20000 makes a long run, with a new seed each time.
"""

import contextlib
import copy
import io
import os
import platform
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from remelt.dialects import sizes
from remelt.pipelines import pipeline_text, reproducers
from remelt.runtime import BundleError, load
from remelt.runtime.bundles import bundle
from remelt.runtime.launchers import native
from remelt.runtime.plans import expressions
from remelt.tools import cli

RUNS = int(os.environ.get("REMELT_FUZZ_RUNS", 0))
FIXTURES = Path(__file__).parents[1] / "fixtures"
BUNDLES = {
    name: bundle.read(FIXTURES / f"v1-{name}.remelt")
    for name in (["cpu", "gpu"] if platform.machine() == "x86_64" else ["gpu"])
}

fuzz = settings(
    max_examples=RUNS or 100,
    derandomize=not RUNS,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@st.composite
def damaged(draw, valid, pieces):
    """Valid text or bytes, with up to three stretches replaced."""
    data = draw(valid)
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(pieces) + data[start + draw(st.integers(0, 4)) :]
    return data


def pieces(*words):
    return st.sampled_from([*words, "", " ", "\n", "\0", "é", "\udc80"]) | st.text(max_size=3)


passes = st.sampled_from(
    [
        *("cse", "simplify", "melt-optimize", "canonicalize{max-iterations=2 top-down}"),
        *("partition{memory-budget=0.5}", 'partition{memory-budget="1 GiB"}'),
        *("functionalize{remove-views}", "remelt-pipeline{index-width=64}"),
    ]
)
pipelines = st.recursive(
    passes,
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["{}", "builtin.module({})", "func.func({})", "any({})"]),
        st.lists(inner, max_size=3).map(",".join),
    ),
    max_leaves=4,
)
punctuation = pieces(*"(){},=\"'\\[]", "\\u", "-1", "9" * 5000)


@fuzz
@given(damaged(pipelines, punctuation))
def test_pipeline_text(text):
    try:
        steps = pipeline_text.parse(text)
    except ValueError as error:
        assert type(error) is ValueError
        return
    assert pipeline_text.parse(pipeline_text.text_of(steps)) == steps
    assert all("/" not in pipeline_text.name_of(step) for step in steps)


REPRODUCER = """module {}
{-#
  external_resources: {
    mlir_reproducer: { pipeline: "builtin.module(fuse)", verify_each: true, emit_code: "cpu" }
  }
#-}
"""


@fuzz
@given(damaged(st.just(REPRODUCER), pieces(*'{}":,\\', "\\FF", "\\22", "{-#", "#-}")))
def test_reproducers(text):
    text = text.encode(errors="replace").decode()  # as it is after being read from a file
    try:
        found = reproducers.read("in.mlir", text)
    except ValueError as error:
        assert type(error) is ValueError and text != REPRODUCER
        return
    assert found.module.count("\n") == text.count("\n")


size_texts = st.recursive(
    st.sampled_from(["s0", "s1", "u0", "0", "1", "2", "-3", "12", str(2**64)]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            ["({}+{})", "{}-{}", "{}*{}", "{}//{}", "{}%{}", "min({},{})", "max({},{})"]
        ),
        inner,
        inner,
    ),
    max_leaves=8,
)
size_pieces = pieces(*"()+-*/%,.#'\\_", "**", "0x", "1if", "True", "lambda:", "ｓ0", "min")  # noqa: RUF001


@fuzz
@given(damaged(size_texts, size_pieces))
@example("1if 1else 1")
@example("'\\d'")
def test_size_expressions(text):
    """The compiler and the runtime each have a parser, and the two must mean the same."""
    found = []
    for parse in (sizes.parse, expressions.python):
        with warnings.catch_warnings(record=True, action="always") as warned:
            try:
                found.append(parse(text))
            except ValueError as error:
                assert type(error) is ValueError
        assert not warned
    if found and not isinstance(found[0], str):
        assert sizes.parse(str(found[0])) == found[0]
    if len(found) == 2:
        size, source = found
        names = compile(source, "", "eval").co_names
        point = {name: 2 + len(name) + ord(name[-1]) % 5 for name in names if name[:2] == "n_"}
        with contextlib.suppress(ZeroDivisionError):
            assert eval(source, point) == eval(expressions.python(str(size)), point)


def slots(data):
    """Every container and key in a manifest."""
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from slots(data[key])


values = st.recursive(
    st.sampled_from([None, True, -1, 2**31, 2**70, 1.5, "", "a.b", "s0", "1//0", "s0)\nprint(1"])
    | st.integers(0, 9)
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("a"), inner),
    max_leaves=2,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield tmp_path_factory.mktemp("fuzz") / "bundle.remelt"


def load_or_refuse(path, name, manifest, sections):
    """With the right checksums it may load. It is never run, as a plan can be any program."""
    bundle.write(path, bundle.Bundle(manifest, sections))
    with contextlib.suppress(BundleError):
        load(path, emulate=name == "gpu")
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert cli.main(["inspect", str(path)]) in (0, 1)


@fuzz
@given(st.sampled_from(list(BUNDLES)), st.data())
def test_manifests(path, name, data):
    manifest = copy.deepcopy(BUNDLES[name].manifest)
    for _ in range(data.draw(st.integers(1, 2))):
        places = list(slots(manifest))
        (container, key), (other, its_key) = (
            places[data.draw(st.randoms(use_true_random=True)).randrange(len(places))]
            for _ in range(2)
        )
        container[key] = data.draw(values | st.just(copy.deepcopy(other[its_key])))
        if data.draw(st.integers(0, 4)) == 4:
            del container[key]
    load_or_refuse(path, name, manifest, BUNDLES[name].sections)


@fuzz
@given(damaged(st.just(bytes(BUNDLES["gpu"].sections["weights"])), st.binary(max_size=4)))
def test_weights(path, weights):
    contents = BUNDLES["gpu"]
    load_or_refuse(path, "gpu", contents.manifest, contents.sections | {"weights": weights})


@fuzz
@given(damaged(st.just((FIXTURES / "v1-gpu.remelt").read_bytes()), st.binary(max_size=4)))
def test_bundle_files(path, data):
    path.write_bytes(data)
    is_intact = data == (FIXTURES / "v1-gpu.remelt").read_bytes()
    with contextlib.nullcontext() if is_intact else pytest.raises(BundleError):
        bundle.read(path)


@fuzz
@given(
    damaged(st.just(bytes(bundle.read(FIXTURES / "v1-cpu.remelt").sections["object"])), st.binary())
)
def test_symbol_tables(code):
    try:
        native._symbols(code)
    except ValueError as error:
        assert "the object code is" in str(error)
