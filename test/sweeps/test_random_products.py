"""A few seeds of the random products, and proof that their checks can fail."""

import pytest
import torch

from remelt.codegen.cpu.products.workspace import Workspace

from support.products import Generated, whole
from sweeps.random_products import check_seed

SMALL = 1e6  # terms


@pytest.mark.parametrize("seed", range(3))
def test_random_products(seed):
    check_seed(seed, "cpu", SMALL)


def test_a_workspace_that_is_too_small_is_found(monkeypatch):
    """The sums of so small a product end within the guard bytes."""
    lay_out = Workspace.__init__

    def shortened(self, *args):
        lay_out(self, *args)
        self.size = self.sums[0]

    monkeypatch.setattr(Workspace, "__init__", shortened)
    with pytest.raises(AssertionError, match="wrote after a buffer"):
        Generated(torch.mm, fence=None)(whole(2, 3), whole(3, 4))
