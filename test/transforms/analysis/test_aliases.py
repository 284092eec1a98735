"""Which values share memory."""

from remelt.dialects import ops, sizes
from remelt.transforms.analysis import aliases
from remelt.transforms.fusion import Fuse

from support.graphs import Function, matrix


def test_a_place_shares_memory_only_if_it_needs_no_copy():
    f = Function()
    a = f.call(*f.arguments)
    transposed = f.permute(a, (1, 0))
    in_place, copied = f.place(transposed, (1, 512)), f.place(transposed, (512, 1))
    assert [aliases.memory_of(x) for x in (transposed, in_place, copied)] == [a, a, copied]
    assert aliases.memory_of(copied, through_copies=True) is a


def test_the_prediction_is_what_fusion_makes_of_a_place():
    f = Function()
    row = f.slice(f.call(*f.arguments), 0, 3, 1)
    assert aliases.as_alias(row, row)[1] == 3 * 512
    (result,) = Fuse().transform(f.returning(f.place(row, row.strides))).outputs
    assert result.node.offset == 3 * 512 and isinstance(aliases.base(result).node, ops.Call)


def test_a_chain_of_aliases_starts_at_its_base_only_if_each_link_does():
    f = Function()
    (x,) = f.arguments
    first, shifted = f.alias(x, (8,), (1,)), f.alias(x, (8,), (1,), 1)
    chains = f.alias(first, (2,), (1,)), f.alias(shifted, (2,), (1,))
    assert [aliases.base(each) for each in chains] == [x, x]
    assert [aliases.starts_at_base(each) for each in chains] == [True, False]


def test_bases_share_a_buffer_once_they_have_destinations():
    f = Function()
    a = f.call(*f.arguments)
    b = f.kernel(a, into=a)
    reused = f.append(ops.Empty([b], [matrix()]))
    c, apart = f.kernel(f.arguments[0], into=reused), f.kernel(f.arguments[0])
    buffers = f.graph.buffers()
    assert [aliases.base(x) for x in (b, c)] == [b, c]
    assert [buffers[x] for x in (b, c, apart, *f.arguments)] == [a, a, apart, *f.arguments]


def test_a_scatter_is_tied_to_its_base():
    f = Function(2)
    base, source = f.arguments
    updated = f.scatter(base, f.slice(source, 0, 0, 2), [], sizes.dims(2))
    assert base not in aliases.untied_operands(updated.node)
    (fusion,) = Fuse().transform(f.returning(updated)).all(ops.Fusion)
    assert aliases.tied_operands(fusion) == {0: 1}
