"""What many tests do: define a function of tensors, and compare it with PyTorch in float64."""

import re

import pytest
import torch

import distfuse as df
from distfuse.planner import host_ir

# These allow for one rounding of the result, and for some in the steps before it.
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def backends_with_kernels(needs_hopper=False):
    """Returns a `backend` fixture for a file whose tests mean nothing without generated kernels."""

    @pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
    def backend(request, monkeypatch):
        if needs_hopper and request.param == "cuda" and torch.cuda.get_device_capability()[0] != 9:
            pytest.skip("needs a Hopper GPU")
        monkeypatch.setenv("DISTFUSE_BACKEND", "emulator")
        return request.param

    return backend


def define(function, inputs, *, static_sizes=False):
    """`function` takes `fd.ops` and a handle for each input, and returns one output or several."""
    kinds = {bool: df.DataType.Bool, int: df.DataType.Int, float: df.DataType.Double}
    with df.FusionDefinition() as fd:
        handles = [
            fd.define_scalar(kinds[type(x)])
            if type(x) in kinds
            else fd.from_pytorch(x, static_sizes)
            for x in inputs
        ]
        for output in as_list(function(fd.ops, *handles)):
            fd.add_output(output)
    return fd


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def widened(x):
    if isinstance(x, df.DistributedTensor):
        x = x.full_tensor()
    if not isinstance(x, torch.Tensor):
        return x
    return x.cpu().double() if x.is_floating_point() else x.cpu()


def assert_matches(results, expected, scale=None):
    """Floats may be off by their type's tolerance times (the value + `scale`, a typical value)."""
    for result, wanted in zip(results, as_list(expected), strict=True):
        tolerance = TOLERANCES.get(result.dtype, 0)
        finite = wanted[wanted.isfinite()].double().abs()
        typical = scale or (finite.mean().item() if finite.numel() else 0)
        torch.testing.assert_close(
            widened(result),
            widened(wanted),
            rtol=tolerance,
            atol=tolerance * typical,
            equal_nan=True,
        )


def check(function, reference, inputs):
    """Returns the definition, once its results have matched."""
    fd = define(function, inputs)
    assert_matches(fd.execute(inputs), reference(*map(widened, inputs)))
    return fd


def program(fd, inputs):
    return fd._built().fusion.program_for(inputs)


def launches(fd, inputs):
    return [step for step in program(fd, inputs).steps if isinstance(step, host_ir.Launch)]


def work(fd, inputs):
    """Returns the kind of each kernel, library call and collective, such as "AllGather"."""
    return work_in(fd.explain(inputs))


def work_in(plan):
    return [kind for kind in re.findall(r" = ([A-Z]\w+)", plan) if kind != "Alias"]
