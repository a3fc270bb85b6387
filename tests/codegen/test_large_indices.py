"""Sizes and offsets past what 32 bits, or a grid's second axis, can count."""

import pytest
import torch

from tests.support import check, define, launches

BEYOND = 2**31 + 8


def index_types(fd, inputs):
    texts = [step.kernel.source.text for step in launches(fd, inputs)]
    return ["i64" if "index_t = i64" in text else "i32" for text in texts]


@pytest.mark.parametrize(
    ("size", "expected"), [(2**30, "i32"), (2**31 - 1, "i64"), (BEYOND, "i64")]
)
def test_indices_widen_before_the_last_block_could_overflow(size, expected):
    x = torch.empty(size, dtype=torch.uint8, device="meta")
    assert index_types(define(lambda ops, x: x + x, [x]), [x]) == [expected]


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    fd = define(
        lambda ops, x: [ops.sum(x), ops.argmax(ops.segment_set(x + x), 0)], [torch.ones(2).byte()]
    )
    for size in (16, 24, BEYOND):  # a symbolic plan with narrow indices must not serve the last
        x = torch.ones(size, dtype=torch.uint8, device="cuda")
        x[-1] = 2
        assert [y.item() for y in fd.execute([x])] == [size + 1, size - 1]


def test_a_small_view_whose_offsets_pass_32_bits(device):
    memory = torch.empty(BEYOND, dtype=torch.uint8, device=device)  # hardly any of it is touched
    for stride in (8, 16, 2**30):
        x = memory.as_strided((3, 4), (stride, 1))
        x.copy_(torch.arange(12).reshape(3, 4))
        check(lambda ops, x: [x + x, ops.sum(x, [0])], lambda x: [x + x, x.sum(0)], [x])


@pytest.mark.parametrize("dim", [0, 1])
def test_a_batch_of_more_rows_than_a_grid_has_along_y(dim, device):
    x = torch.randn(70_000, 2, device=device).movedim(1, dim).contiguous()
    check(lambda ops, x: ops.sum(x, [dim]), lambda x: x.sum(dim), [x])
