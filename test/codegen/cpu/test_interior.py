"""Away from the ends of its loops, a nest tests no bounds."""

import pytest
import torch
import torch.nn.functional as F

from remelt.codegen.cpu.interior_loops import InteriorLoops

from support import guards, lanewise
from support.compiled import agree, check, leaf

TARGET = "cpu:x86-64-v3"
PROGRAMS = {
    "average": lambda x: F.avg_pool2d(x.relu(), 3, 1, 1),
    "maximum": lambda x: F.max_pool2d(x, 3, 1, 1),
    "reflection": lambda x: F.pad(x * 2, (2, 3, 1, 2), "reflect"),
    "resizing": lambda x: F.pad(F.interpolate(x, None, 2, "bilinear"), [1] * 4, "replicate"),
}


@pytest.fixture
def interiors(monkeypatch):
    lanewise.require("x86-64-v3")
    found, build = [], InteriorLoops.build

    def noting(self, *team):
        found.append(self.inner.nest)
        build(self, *team)

    monkeypatch.setattr(InteriorLoops, "build", noting)
    return found


def test_a_windows_interior_has_plain_loads(interiors):
    check(PROGRAMS["average"], torch.randn(2, 3, 30, 131), target=TARGET)
    (nest,) = interiors
    loads = [scalar for scalar in nest.scalars() if scalar.kind == "load"]
    assert [load.guard for load in loads] == [None] * 9


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled
def test_the_ends_and_the_interior_meet_at_any_size(interiors, name):
    fn = PROGRAMS[name]
    with guards.guarded():
        compiled = check(fn, leaf(2, 3, 30, 131), target=TARGET, dynamic=True)
        for shape in [(4, 5), (5, 9), (6, 24), (7, 25), (9, 26), (8, 41), (31, 73)]:
            agree(compiled, fn, [leaf(2, 3, *shape)])
    assert interiors
