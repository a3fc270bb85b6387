"""A `bincount` stays in the graph if a top-k bounds its keys, and only then."""

import pytest
import torch


def test_the_choices_of_a_top_k_are_counted_in_one_graph(compile, real_device):
    def counts(x):
        _, chosen = torch.topk(x, 2, dim=-1)
        first = x.topk(3).indices[:, 0].int()
        return torch.bincount(chosen.reshape(-1), minlength=8), first.bincount(minlength=9)

    x = torch.randn(30, 8, device=real_device)
    torch.testing.assert_close(compile(counts, fullgraph=True)(x), counts(x))


def written_through_a_view(x):
    keys = (chosen := x.topk(2).indices).view(-1)
    chosen += 5
    return keys.bincount(minlength=8)


def along_a_longer_axis(x):
    return x.topk(2, 0).indices.flatten().bincount(minlength=8)


@pytest.mark.parametrize("counts", [written_through_a_view, along_a_longer_axis])
def test_keys_that_may_pass_the_length_are_all_counted(counts):
    x = torch.randn(30, 8)
    assert torch.equal(torch.compile(counts, backend="distfuse")(x), counts(x))
