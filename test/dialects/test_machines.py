"""The machine model."""

import sys

import llvmlite.binding as llvm
import machine as benchmark
import pytest

from remelt.codegen import targets
from remelt.dialects import machines
from remelt.dialects.machines.cpus import Core
from remelt.dialects.target import Target


def features_known_to_llvm(cpu, candidates):
    """LLVM inlines a function only into one that has all of its features."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = targets.triple(Target("cpu", cpu.name, cpu.vector_bits))
    lines = [f'target triple = "{triple}"']
    for number, feature in enumerate(candidates):
        lines += [
            f'define i32 @needs{number}() "target-cpu"="{cpu.name}" "target-features"="+{feature}"',
            "{ %x = load volatile i32, ptr @cell ret i32 %x }",
            f'define i32 @call{number}() "target-cpu"="{cpu.name}"',
            f"{{ %x = call i32 @needs{number}() ret i32 %x }}",
        ]
    module = llvm.parse_assembly("\n".join([*lines, "@cell = global i32 0"]))
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu.name)
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    return {
        feature
        for number, feature in enumerate(candidates)
        if "@needs" not in str(module.get_function(f"call{number}"))
    }


def test_llvm_agrees_about_dot_products():
    on_x86 = {name: cpu for name, cpu in machines.CPUS.items() if not cpu.is_arm}
    for name, cpu in on_x86.items():
        found = features_known_to_llvm(cpu, benchmark.DOT_PRODUCTS)
        if "avx512vnni" in found:  # which does all that the narrower form does
            found.discard("avxvnni")
        assert found == set(cpu.features) & set(benchmark.DOT_PRODUCTS), name


def test_llvm_agrees_about_matrix_units():
    for name, cpu in machines.CPUS.items():
        candidates = [x for x in benchmark.MATRIX_UNITS if x.startswith("amx") != cpu.is_arm]
        found = {benchmark.MATRIX_UNITS[x] for x in features_known_to_llvm(cpu, candidates)}
        assert found == set(cpu.matrix_unit_types), name


def test_every_core_is_described_whole():
    for cpu in machines.CPUS.values():
        core = cpu.core
        assert list(core.cache_kib) == sorted(core.cache_kib)
        assert len(core.bandwidths) == len(core.cache_kib) + 1
        assert core.fma_chains < cpu.vector_registers


@pytest.mark.parametrize(
    ("name", "block_elements", "kept_kib", "streaming_mib"),
    [
        ("znver3", 4096, 512, 24),
        ("znver5", 4096, 512, 24),
        ("haswell", 4096, 256, 6),
        ("x86-64-v3", 4096, 256, 24),
        ("neoverse-v2", 8192, 512, 24),
    ],
)
def test_thresholds_follow_the_caches(name, block_elements, kept_kib, streaming_mib):
    cpu = machines.CPUS[name]
    found = cpu.block_elements, cpu.kept_bytes >> 10, cpu.streaming_bytes >> 20
    assert found == (block_elements, kept_kib, streaming_mib)


def test_the_model_follows_from_the_ir():
    narrow = Target.of({"target": "cpu:znver5", "vector_bits": 256}).machine
    assert (narrow.lanes, narrow.vector_registers, narrow.has_free_masks) == (8, 32, False)
    assert narrow.core == machines.CPUS["znver5"].core
    assert Target.of({"target": "cuda:sm_90"}).machine.multiprocessors == 132


@pytest.mark.parametrize(
    ("name", "hidden", "expected"),
    [
        ("znver5", (), "znver5"),
        ("znver9", (), "x86-64-v4"),
        ("znver5", ("avx512f",), "x86-64-v3"),
        ("generic", ("avx512f", "avx2"), "x86-64-v2"),
    ],
)
def test_a_host_goes_by_a_name_that_it_can_run(monkeypatch, name, hidden, expected):
    present = {feature: feature not in hidden for feature in machines.CPUS["znver5"].features}
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: name)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: present)
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "x86_64-unknown-linux-gnu")
    assert targets.host.__wrapped__().machine == machines.CPUS[expected]


def test_the_benchmark_prints_a_row_of_the_model(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["machine.py", "--quick"])
    benchmark.main()
    core = eval(capsys.readouterr().out.splitlines()[-1], {"Core": Core})
    assert len(core.bandwidths) == len(core.cache_kib) + 1
    assert min(core.gflops, core.launch_us, *core.bandwidths) > 0
