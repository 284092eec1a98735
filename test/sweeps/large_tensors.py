"""Checks each schedule on the CPU with tensors of over 2^31 elements. It needs 5 GB of memory.

    python -m sweeps.large_tensors [name ...]

The results are compared with eager's a band at a time, so that no second copy is held.
"""

import sys

import torch

from support.compiled import Compiled

ROWS, COLUMNS = 2**15 + 3, 2**16 + 5
BAND = 1024  # rows
PRIME = 251  # so that no power of two is a period of the elements, and a wrapped index shows


def matrix():
    period = torch.randperm(PRIME, generator=torch.Generator().manual_seed(0)).to(torch.uint8)
    count = ROWS * COLUMNS
    x = period.repeat(count // PRIME + 1)[:count].view(ROWS, COLUMNS)
    x[-1, -2] = 255  # the one greatest element
    return x


def by_rows(fn):
    """For a function whose results have a row for each row of its argument."""

    def check(x, compile_):
        got = compile_(fn)(x)
        return all(map(torch.equal, got.split(BAND), map(fn, x.split(BAND))))

    return check


def transpose(x, compile_):
    got = compile_(lambda x: x.t().contiguous())(x)
    return got.is_contiguous() and all(map(torch.equal, got.t().split(BAND), x.split(BAND)))


def column_sums(x, compile_):
    got = compile_(lambda x: x.sum(0, dtype=torch.int32))(x)
    return torch.equal(got, sum(band.sum(0, dtype=torch.int32) for band in x.split(BAND)))


def total(x, compile_):
    got = compile_(lambda x: (x.sum(), x.argmax()))(x)
    want = sum(int(band.sum(1, dtype=torch.int32).sum()) for band in x.split(BAND))
    return [int(y) for y in got] == [want, x.numel() - 2]


def gather(x, compile_):
    rows, positions = torch.tensor([ROWS - 1, 0, -2]), torch.tensor([2**31 + 7, 5, -2, 2**31 - 1])

    def fn(x, rows, positions):
        return x[rows] + 1, x.flatten()[positions]

    return all(map(torch.equal, compile_(fn)(x, rows, positions), fn(x, rows, positions)))


def large_gather(x, compile_):
    """Only the result is large."""
    table, rows = x[:7].clone(), torch.arange(ROWS) % 7
    got = compile_(lambda table, rows: table[rows])(table, rows)
    return all(map(torch.equal, got.split(BAND), (table[band] for band in rows.split(BAND))))


def scatter(x, compile_):
    def negate(x, positions):
        x.view(-1)[positions] ^= 255

    positions = torch.tensor([2**31 + 7, 7, x.numel() - 1])
    before = x.view(-1)[positions]
    compile_(negate)(x, positions)
    after = x.view(-1)[positions]
    negate(x, positions)
    return torch.equal(after, ~before)


def product(x, compile_):
    """Its large operand is read along the inner axis, and across it."""

    def fn(x, row, column):
        return torch._int_mm(x, column), torch._int_mm(row, x)

    x = x.view(torch.int8)
    row, column = x[:9, :ROWS].clone(), x[:3].T.contiguous()
    tall, wide = compile_(fn)(x, row, column)
    bands = zip(x.split(BAND), row.split(BAND, 1), strict=True)
    parts = [fn(band, piece.contiguous(), column) for band, piece in bands]
    is_tall = torch.equal(tall, torch.cat([part[0] for part in parts]))
    return is_tall and torch.equal(wide, sum(part[1] for part in parts))


def large_product(x, compile_):
    """Only the result is large."""

    def fn(lhs, rhs):
        return (lhs @ rhs > 30_000).to(torch.uint8)

    lhs, rhs = x[:, :2].float(), x[:2].float()
    got = compile_(fn)(lhs, rhs)
    return all(map(torch.equal, got.split(BAND), (fn(band, rhs) for band in lhs.split(BAND))))


CHECKS = {
    "pointwise": by_rows(lambda x: x * 3 + 1),
    "broadcast": by_rows(lambda x: x > x[:, 1:2]),
    "concatenation": by_rows(lambda x: torch.cat([x[:, 9:], x[:, :9] + 1], 1)),
    "row_sums": by_rows(lambda x: x.sum(1, dtype=torch.int32)),
    "persistent": by_rows(lambda x: x - x.amax(1, keepdim=True)),
    **{f.__name__: f for f in (transpose, column_sums, total, gather, large_gather, scatter)},
    **{f.__name__: f for f in (product, large_product)},
}


def main(names):
    if unknown := set(names) - CHECKS.keys():
        return f"there is no check {min(unknown)!r}, only {', '.join(CHECKS)}"
    x, failures = matrix(), 0
    for name in names or CHECKS:
        for dynamic in (False, True):
            made = []

            def compile_(fn, made=made, dynamic=dynamic):
                torch._dynamo.reset()
                made.append(Compiled(fn, dynamic=dynamic))
                return made[0]

            is_right = CHECKS[name](x, compile_)
            is_right &= bool(made[0].report.kernels) and not made[0].report.fallbacks
            failures += not is_right
            sizes = "dynamic" if dynamic else "static"
            print("ok  " if is_right else "FAIL", name, sizes, made[0].schedules(), flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
