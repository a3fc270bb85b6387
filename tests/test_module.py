"""The small things at module level: versions, layouts and conversions."""

import sys
import unittest

import pytest
import torch

import distfuse as df
from distfuse import DataType, pytorch_utils
from distfuse.nvfuser_version import NvfuserVersion, Version
from tests import jobs


def test_importing_touches_neither_cuda_nor_mpi():
    script = """if True:
        import sys, torch

        before = set(sys.modules)
        # Even counting the GPUs starts the driver, after which a fork cannot use them.
        torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = None
        import distfuse, distfuse.doctor

        print([x for x in set(sys.modules) - before if x.startswith(("cuda", "mpi4py"))])
    """
    result = jobs.run([sys.executable, "-c", script], PMI_SIZE=2)  # even as one of several ranks
    assert (result.returncode, result.stdout) == (0, "[]\n"), result.stderr


def test_what_few_programs_use_is_imported_late_but_never_by_a_first_call():
    script = """if True:
        import sys, torch
        import distfuse as df

        def loaded():
            return {x.removeprefix("distfuse.") for x in sys.modules if x.startswith("distfuse.")}

        def first_call(x):
            before = loaded()
            with df.FusionDefinition() as fd:
                fd.add_output(fd.ops.sum(fd.from_pytorch(x), [0]))
            fd.execute([x])
            assert loaded() == before, loaded() - before

        late = '''frontend.nvfuser.scheduling frontend.nvfuser.multidevice frontend.inspect.profile
            planner.inspect.report mesh.partition runtime.comm.watchdog runtime.comm.simulation'''
        assert not loaded() & {*late.split()}
        assert "runtime.comm.bootstrap.exits" in loaded()
        assert {*df.__all__} <= {*dir(df)} and not hasattr(df, "Simulate")
        first_call(torch.ones(4, 4))
        first_call(df.distribute(torch.ones(4, 4), df.DeviceMesh([0]).sharding("x", None)))
        from distfuse import *
    """
    result = jobs.run([sys.executable, "-c", script])
    assert result.returncode == 0, result.stderr


def test_versions_compare_by_their_numbers():
    version = NvfuserVersion("0.10.0+git1234")
    assert "0.9" < version < Version("0.11")
    assert version == "0.10+other"
    assert version != "no version"
    assert df.version() == df.__version__ > "0.0.0"


def test_layout_descriptors():
    sizes, strides = (4, 3, 5), (2, 0, 8)
    assert df.compute_tensor_descriptor(sizes, strides) == ([True, None, False], [0, 1, 2])
    assert df.compute_contiguity(sizes, strides) == [False, None, False]
    x = torch.empty(2, 3, 4, 5, memory_format=torch.channels_last)
    assert df.compute_tensor_descriptor(x.shape, x.stride()) == ([True] * 4, [3, 0, 2, 1])
    with pytest.raises(RuntimeError, match="differ in length"):
        df.compute_contiguity([1], [])


def test_dtype_conversions():
    convert = pytorch_utils.torch_dtype_to_nvfuser_dtype
    assert (convert(torch.int64), convert(float)) == (DataType.Int, DataType.Double)
    kinds = [pytorch_utils.python_scalar_to_nvfuser_dtype(x) for x in (True, 1, 1.0, 1j)]
    assert kinds == [DataType.Bool, DataType.Int, DataType.Double, DataType.ComplexDouble]
    with pytest.raises(TypeError, match="no DataType for torch.uint64"):
        convert(torch.uint64)


def test_a_test_that_runs_out_of_memory_is_tried_twice():
    @pytorch_utils.retry_on_oom_or_skip_test
    def fails(times):
        if times:
            raise torch.OutOfMemoryError(times.pop())
        return "passed"

    assert fails(["once"]) == "passed"
    with pytest.raises(unittest.SkipTest):
        fails(["once", "twice"])


def test_device_properties():
    properties = pytorch_utils.DEVICE_PROPERTIES
    if torch.cuda.is_available():
        assert properties["gpu_name"] == torch.cuda.get_device_name()
        assert 100 < properties["gpu_peak_bandwidth_gbps"] < 100_000
    else:
        assert properties is None


def test_names_that_programs_import_from_nvfuser():
    from distfuse._C import DataType as from_extension

    assert from_extension is DataType
    assert all(getattr(df._C, name) is getattr(df, name) for name in df.__all__)
    assert [kind.name for kind in df.MemoryType] == ["local", "shared", "global"]


def test_scheduler_parameters_stand_alone():
    for kind in (df.PointwiseParams, df.ReductionParams, df.MatmulParams):
        assert isinstance(kind(), df.HeuristicParams) and kind().cparams == df.CompileParams()
    parameters = df.MatmulParams()
    parameters.tile_sizes = df.MatMulTileOptions(df.GemmTile(64, 256, 64), df.GemmTile(64, 256, 64))
    assert parameters.tile_sizes.cta_tile.n == 256 != df.MatmulParams().tile_sizes.cta_tile.n
    with pytest.warns(UserWarning, match="cta_order has no effect"):
        parameters.cta_order = df.MatmulTileRasterizationOrder.column_major
