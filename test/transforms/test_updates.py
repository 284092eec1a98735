"""A write to one row of a large argument costs one row, by the emulator's count of bytes."""

import pytest
import torch

from remelt.runtime.emulator import emulated_driver

from support.compiled import Compiled, agree, check

ROW = (2, 4, 1, 16)
ROW_BYTES = 512


def assign(cache, row, at):
    cache[:, :, at] = row


def assign_a_slice(cache, row, at):
    cache[:, :, at : at + 1] = row


def add(cache, row, at):
    cache[:, :, at] += row


def carry_on(cache, row, at):
    cache[:, :, at + 1 : at + 2] = cache[:, :, at : at + 1] * 2 + row


def exchange(cache, row, at):
    old = cache[:, :, at].clone()
    cache[:, :, at] = row
    return old + cache[:, :, at]


def keys_and_values(cache, row, at):
    keys, values = cache.unbind(0)
    keys[:, at], values[:, at] = row[0], row[1]
    return keys[:, 17] * values[:, 17]


# The write, whether its position is a tensor, and how many rows it stores, results included.
WRITES = {
    "index_copy_": (lambda cache, row, at: cache.index_copy_(2, at, row), True, 1),
    "index_put_": (assign, True, 1),
    "scatter_": (lambda cache, row, at: cache.scatter_(2, at.expand(ROW), row), True, 1),
    "slice": (assign_a_slice, False, 1),
    "add": (add, True, 2),
    "carry on": (carry_on, False, 2),
    "exchange": (exchange, True, 3),
    "keys and values": (keys_and_values, True, 1.5),
}
LAYOUTS = {
    "contiguous": lambda: torch.randn(2, 4, 512, 16),
    "transposed": lambda: torch.randn(2, 512, 4, 16).transpose(1, 2),
    "with gaps": lambda: torch.randn(2, 4, 600, 16)[:, :, :512],
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [*((name, "contiguous") for name in WRITES), ("add", "transposed"), ("add", "with gaps")],
)
def test_only_the_row_is_read_and_written(name, layout):
    fn, is_tensor, rows = WRITES[name]
    compiled, cache = Compiled(fn, "emulate:sm_90", dynamic=not is_tensor), LAYOUTS[layout]()
    for position in (17, 300):
        at = torch.tensor([position]) if is_tensor else position
        with emulated_driver(90).record() as launches:
            agree(compiled, fn, (cache, torch.randn(ROW), at))
        assert sum(launch.stores.bytes for launch in launches) == rows * ROW_BYTES
        # Each thread reads the position too. The cache has 512 rows.
        assert sum(launch.loads.bytes for launch in launches) <= 8 * rows * ROW_BYTES
    assert (compiled.graphs, compiled.report.fallbacks) == (1, [])


def test_on_the_cpu_no_kernel_copies_the_cache():
    args = LAYOUTS["with gaps"](), torch.randn(ROW), torch.tensor([17])
    assert check(keys_and_values, *args).schedules() == ["scatter", "scatter", "pointwise"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x.index_put_((i,), x.clone()),
        lambda x, i: x.copy_(x.flip(0)),
        lambda x, i: x.copy_(x.t().clone()),
        lambda x, i: x.clone() + x.index_fill_(0, i[:3], 2).index_fill_(1, i[:3], 3).t(),
    ],
    ids=["permuted", "flipped", "transposed", "old and new"],
)
def test_no_write_is_in_place_if_a_kernel_would_read_what_it_overwrites(fn, target):
    check(fn, torch.randn(150, 150), torch.randperm(150), target=target)
