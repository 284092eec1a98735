"""What ptxas refuses among the mnemonics that `isa` can read: on any GPU, or on an older one.

Each row is searched for in the mnemonic. A dot is a literal dot, and `~` stands for any text.
"""

import functools
import re

from ..errors import InvalidPtx

_SCOPE, _ORDER = ".(cta|gpu|sys)", ".(weak|volatile|relaxed|acquire|release|acq_rel)"
_OPERATOR = ".(ca|cg|cs|lu|cv|wb|wt)."
_WIDE = ".(v4.[bsuf]64|v8.[bsuf]32)"

_ILLEGAL = [
    "^(?!cvt|ex2)~.ftz~.bf16",
    "^(?!cvt)~.sat.(bf16|f32x2)",
    "^(add|sub|mul)~.r[zmp](.ftz)?(.sat)?.b?f16|^fma.r[zmp](?!~.f32)~.f16",
    "^(abs|neg|min|max|setp?)~(f32x2|.ftz~.f64)",
    "^(min|max).NaN.f64",
    "^mad.r~(f16|x2|relu)|^fma~.relu.f32",
    "^tanh~.ftz|^ex2.approx(.ftz.f16|.bf16)",
    "^setp?.(?!eq|ne)~.b[0-9]+$|^setp?.(lo|ls|hi|hs)~.s[0-9]+$|^set~.f32.b?f16$",
    "^cvt(?!~f32)~.ftz|^cvt~.sat~bf16",
    "^cvt(?!.r[nz](.relu)?.b?f16(x2)?.f32$)~(relu|x2)",
    "^cvt.r[nzmp](.ftz)?(.sat)?.(f64.f(16|32|64)|f32.f(16|32)|f16.f16|bf16.bf16)$",
    "^bar.~.aligned",
    f"{_ORDER}~{_ORDER}|{_SCOPE}~{_SCOPE}",
    "^(atom|red)~.(weak|volatile|add.s64)|^red(.~)?.(acquire|acq_rel|cas|exch)",
    "^ld~.(release|acq_rel|wb|wt)|^st~.(acquire|acq_rel|nc|ca.|cv|lu|L2::[0-9]+B)",
    f"^(ld|st)(.weak|.volatile)?{_SCOPE}|^(ld|st).(relaxed|acquire|release)(?!{_SCOPE})",
    "^(ld|st).(volatile|relaxed|acquire|release)~.(const|param)",
    "^(ld|st).(relaxed|acquire|release)~.local",
    f"^(ld|st).(volatile|relaxed|acquire|release)~{_OPERATOR}|.volatile~.(L1|L2::cache_hint)",
    "^ld(?!.global)~.nc|.(const|shared|local|param)~.L[12]::",
    f".L2::evict(?!~({_WIDE}|.b64$))|^(ld|st)~.L2::evict_(unchanged|[a-z]+.b64)",
    f".(const|shared|local|param)~{_WIDE}|.v2.b128",
]
_SINCE = {
    100: [_WIDE, "f32x2", "^(add|sub|fma)~.f32.b?f16"],
    90: [
        "^(add|sub|mul|setp?|ex2|tanh|atom|red)~bf16",
        "^cvt(?!.r[nzmp](.ftz)?(.relu)?.bf16(x2)?.f32|(.r[nzmp])?.f32.bf16)~bf16",
        "[su]16x2|^(min|max).relu|^griddepcontrol|^fence.(acquire|release)",
    ],
    80: [
        "bf16|.relu|.NaN|^(min|max)~f16|^cvt~x2|^redux|^createpolicy|.L2::(256B|cache_hint)",
        "^cp.async|^mma~k16",
    ],
}


@functools.cache
def _any_of(*rows: str) -> re.Pattern[str]:
    return re.compile("|".join(rows).replace(".", r"\.").replace("~", ".*"))


@functools.cache
def require_legal(mnemonic: str, capability: int) -> None:
    if _any_of(*_ILLEGAL).search(mnemonic):
        raise InvalidPtx(f"the modifiers and types of '{mnemonic}' do not go together")
    for since, rows in _SINCE.items():
        if capability < since and _any_of(*rows).search(mnemonic):
            raise InvalidPtx(f"'{mnemonic}' needs sm_{since}, but the PTX is for sm_{capability}")
