"""The operator behind `flex_attention` is as we take it to be, and only Remelt trains it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from remelt.frontend.torch_internals import fake_tensors, flex

from support.compiled import leaf


def attend(q):
    return flex_attention(q, q, q)


def test_only_our_backends_are_given_a_graph_that_trains():
    graphs = []

    def ours(gm, inputs):
        graphs.append(gm)
        return lambda *args: [None]

    flex.take_over(ours, lambda query, *rest: (query[0], None, None))
    q = leaf(1, 1, 4, 4)
    torch.compile(attend, backend=ours, fullgraph=True)(q)
    assert torch.ops.higher_order.flex_attention in [x.target for x in graphs[0].graph.nodes]
    (result,) = graphs[0].graph.output_node().args[0]
    assert result.meta["example_value"].shape == (1, 4, 4)
    for other in (attend, torch.compile(attend, backend="eager")):
        with pytest.raises(NotImplementedError, match="backward on CPU"):
            other(q)


def test_this_thread_alone_hands_its_mods_to_a_stand_in():
    def score_mod(score, b, h, i, j):
        return score

    def ours(query, key, value, score_mod, *rest):
        return score_mod, None, None

    q = leaf(1, 1, 4, 4)
    with flex.without_dynamo(), flex.diverted(ours), ThreadPoolExecutor(1) as pool:
        assert flex_attention(q, q, q, score_mod) is score_mod
        assert isinstance(pool.submit(attend, q).exception(), NotImplementedError)
        with pytest.raises(TypeError, match="FlexAttentionHOP"):
            flex.run_operator()


def test_a_block_mask_has_the_lists_that_torch_gives_it():
    def lists():
        mask = create_block_mask(lambda b, h, i, j: i + 3 * h >= j, 1, 2, 10, 14, "cpu", 4)
        return mask.q_num_blocks, mask.q_indices, mask.full_q_num_blocks, mask.full_q_indices

    with flex.without_dynamo():
        found = lists()
    torch.testing.assert_close(found, lists())


def test_a_result_is_laid_out_as_the_query_is():
    result = torch.randn(2, 3, 4, 5)
    found = flex.in_stride_order(result, (96, 8, 24, 1))
    assert found.stride() == (60, 5, 15, 1)
    assert torch.equal(found, result)


def test_dynamic_strides_are_ordered_without_a_guard():
    env = fake_tensors.ShapeEnv(specialize_zero_one=False)
    n = env.create_symintnode(fake_tensors.new_symbol(env, "n", 4, 1, 8), hint=4)
    flex.in_stride_order(torch.randn(2, 3, 4, 5), (15 * n, 5 * n, 5, 1))
    assert env.guards == []
