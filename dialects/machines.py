"""The processors that we know by LLVM's names, and the instructions that we use on each.

Code is generated for the architecture's baseline plus exactly these features; the name only
tunes it. So the list that a bundle checks at load is complete by construction.
"""

from typing import NamedTuple

_SSE2 = ("sse", "sse2")
_SSE4 = (*_SSE2, "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_AVX = (*_SSE4, "avx")
_AVX2 = (*_AVX, "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512cd", "avx512dq", "avx512bw", "avx512vl")
_VBMI = (*_AVX512, "avx512vbmi")
_NEON = ("fp-armv8", "neon")

# The portable x86 names, the most capable first.
X86_LEVELS = ("x86-64-v4", "x86-64-v3", "x86-64-v2", "x86-64")

_NAMES = {
    _SSE2: "x86-64 nocona core2 penryn bonnell atom k8 opteron amdfam10 barcelona btver1",
    _SSE4: "x86-64-v2 nehalem corei7 westmere silvermont goldmont goldmont-plus tremont",
    _AVX: "sandybridge ivybridge btver2 bdver1 bdver2 bdver3",
    _AVX2: """x86-64-v3 haswell core-avx2 broadwell skylake knl knm alderlake raptorlake meteorlake
        arrowlake arrowlake-s lunarlake pantherlake wildcatlake gracemont sierraforest grandridge
        clearwaterforest bdver4 znver1 znver2 znver3""",
    _AVX512: "x86-64-v4 skylake-avx512 skx cascadelake cooperlake",
    _VBMI: """cannonlake icelake-client icelake-server tigerlake rocketlake sapphirerapids
        emeraldrapids graniterapids graniterapids-d diamondrapids novalake znver4 znver5""",
    _NEON: """generic a64fx ampere1 ampere1a ampere1b apple-m1 apple-m2 apple-m3 apple-m4 apple-m5
        carmel cobalt-100 cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a73 cortex-a75
        cortex-a76 cortex-a77 cortex-a78 cortex-a78ae cortex-a510 cortex-a520 cortex-a710
        cortex-a715 cortex-a720 cortex-a725 cortex-x1 cortex-x2 cortex-x3 cortex-x4 cortex-x925
        fujitsu-monaka gb10 grace neoverse-n1 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2
        neoverse-v3 neoverse-v3ae olympus oryon-1 thunderx2t99 tsv110""",
}
CPUS: dict[str, tuple[str, ...]] = {
    name: features for features, names in _NAMES.items() for name in names.split()
}


class Gpu(NamedTuple):
    ptx: int  # the first version of the PTX ISA that has it
    multiprocessors: int  # of its best-known card; this only tunes launch shapes
    shared_bytes: int  # the most that a block can have


GPUS = {
    "sm_75": Gpu(63, 40, 64 << 10),
    "sm_80": Gpu(70, 108, 163 << 10),
    "sm_86": Gpu(71, 72, 99 << 10),
    "sm_87": Gpu(74, 16, 163 << 10),
    "sm_89": Gpu(78, 128, 99 << 10),
    "sm_90": Gpu(78, 132, 227 << 10),
    "sm_100": Gpu(86, 148, 227 << 10),
    "sm_103": Gpu(88, 148, 227 << 10),
    "sm_110": Gpu(90, 20, 227 << 10),
    "sm_120": Gpu(87, 170, 99 << 10),
    "sm_121": Gpu(88, 48, 99 << 10),
}


def vector_bits(features: tuple[str, ...]) -> int:
    return 512 if "avx512f" in features else 256 if "avx2" in features else 128


def prefetches_to_first_level(name: str) -> bool:
    """Zen 5 gains 4% so. Elsewhere a line on its way there takes a slot that loads need."""
    return name == "znver5"


def is_arm(name: str) -> bool:
    return CPUS.get(name) is _NEON
