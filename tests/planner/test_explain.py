"""What `fd.explain` says of communication, as text and as a picture."""

import re
import shutil
import subprocess

import pytest
import torch

import distfuse as df

INPUTS = [torch.empty(2048, 2048, device="meta")] * 2


def matmul_of_row_sharded_matrices(ranks=4, name="tp"):
    rows = df.DeviceMesh(range(ranks), [name]).sharding(name, None)
    with df.FusionDefinition() as fd:
        a, b = (fd.define_tensor([-1, -1], sharding=rows) for _ in range(2))
        fd.add_output(fd.ops.matmul(a, b))
    return fd


@pytest.mark.parametrize(
    ("ranks", "time"), [(8, "50.8 us over NVLink"), (16, "68.7 us over InfiniBand")]
)
def test_each_collective_has_its_size_its_cause_and_its_time(ranks, time):
    """The times are the latency, and the others' shards at the rate of NVLink or of eight cards."""
    line = rf"AllGather\[tp\].*16,777,216 bytes, for matmul at test_explain.py:\d+, {time}"
    assert re.search(line, matmul_of_row_sharded_matrices(ranks).explain(INPUTS))


def test_the_picture_joins_the_steps():
    picture = matmul_of_row_sharded_matrices().explain(INPUTS, format="dot")
    labels = dict(re.findall(r'^ *(n\d+) \[label="(\w+ ?\d?)', picture, re.M))
    edges = {(labels[a], labels[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", picture)}
    assert edges == {
        ("argument 1", "AllGather"),
        ("AllGather", "Matmul"),
        ("argument 0", "Matmul"),
        ("Matmul", "output 0"),
    }


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_it_whatever_the_names():
    picture = matmul_of_row_sharded_matrices(name='a"] \\').explain(INPUTS, format="dot")
    drawn = subprocess.run(["dot", "-Tsvg"], input=picture, text=True, capture_output=True)
    assert (drawn.returncode, drawn.stderr, drawn.stdout.count('class="node"')) == (0, "", 5)


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="'text', 'dot'"):
        matmul_of_row_sharded_matrices().explain(INPUTS, format="png")
