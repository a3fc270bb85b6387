"""What a definition tells about itself: text, scripts, tolerances and its hooks."""

import dataclasses

import pytest
import torch

import distfuse as df
from distfuse import DataType, FusionDefinition
from distfuse.runtime.backends.nvrtc import compile_cubin
from tests.support import assert_matches, define, launches


def run_script(text):
    scope = {}
    exec(text, scope)
    return scope


def test_an_id_or_a_clone_gives_the_same_definition():
    x = torch.randn(5)
    fd = define(lambda ops, x: x * 0.123456789012345, [x.double()])
    df.clone(fd, cloned := FusionDefinition())
    for other in (cloned, FusionDefinition(fd.id()), run_script(fd.repro_script_for())["fd"]):
        assert (other.id(), repr(other)) == (fd.id(), repr(fd))
        assert torch.equal(other.execute([x.double()])[0], x.double() * 0.123456789012345)
    with pytest.raises(RuntimeError, match="blank"):
        df.clone(fd, cloned)
    with pytest.raises(RuntimeError, match="no fusion with id"):
        FusionDefinition(10**9)


def test_inputs_outputs_and_extents():
    with FusionDefinition() as fd:
        x, two = fd.define_tensor([-1, 3]), fd.define_constant(0)
        rate, y, shape = fd.define_scalar(None), fd.define_tensor([3]), fd.define_vector(2)
        fd.define_vector([two])
        fd.add_output(y * rate, y)
        fd.add_output(z := fd.ops.reshape(x, shape))
        fd.add_output(x)
    assert fd.inputs() == [x.index, rate.index, y.index, shape.index]
    assert (fd.outputs(), fd.extents()) == ([z.index, x.index], [-1, -2, -3])


def test_a_repro_script_makes_inputs_of_the_same_layout(capsys):
    inputs = [
        torch.randn(6, 9, dtype=torch.half)[1:, 1::2].T,
        torch.ones(5, dtype=torch.int32).expand(4, 5),
        torch.zeros(0, 2, dtype=torch.bool),
        torch.zeros(2).to(torch.float8_e5m2),
        float("-inf"),
    ]
    fd = define(lambda ops, a, b, c, d, s: a * b + s, inputs)
    with pytest.raises(RuntimeError, match="save_repro_inputs"):
        fd.last_repro_script()
    fd.execute(inputs, print_repro=True, save_repro_inputs=True)
    assert capsys.readouterr().out.strip() == fd.last_repro_script().strip()
    assert fd.last_repro_script() == fd.repro_script_for(inputs)
    scope = run_script(fd.last_repro_script())

    def layouts(tensors):
        return [(x.shape, x.stride(), x.dtype, x.data_ptr() % 16) for x in tensors]

    assert layouts(scope["inputs"][:-1]) == layouts(inputs[:-1])
    assert scope["outputs"][0].isneginf().all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: define(lambda ops, x: ops.sum(x, dims=[2]), [x]), "no axis 2"),
        (lambda x: define(lambda ops, x: -x, [x]).execute([x.double()]), "expected dtype"),
        (lambda x: define(lambda ops, x: -x, [x]).execute([object()]), "a dense torch.Tensor"),
        (lambda x: define(lambda ops, x: -x, [x]).execute(x), "a list or a tuple"),
        (lambda x: define(lambda ops, x: -x, [x]).execute([x], device="meta"), "CUDA devices"),
    ],
)
def test_an_error_logs_a_script_that_has_it_too(caplog, mistake, message):
    with pytest.raises(df.DistfuseError, match=message):
        mistake(torch.ones(2, 3))
    (record,) = caplog.records
    assert record.name == df.logger.name
    with pytest.raises(df.DistfuseError, match=message):
        run_script(record.getMessage().partition("\n")[2])


def test_code_and_schedules_as_text():
    x = torch.randn(8, 256)
    fd = define(lambda ops, x: ops.sum(ops.cos(x), [1]) + 71, [x])
    assert "Reduce[sum, (1,)]" in fd.fusion_ir()
    with pytest.raises(RuntimeError, match="has not run yet"):
        fd.last_cuda_code()
    code, (launch,) = fd.cuda_code_for([x]), launches(fd, [x])
    fd.execute([x], capture_debug_output=True)
    assert fd.last_cuda_code() == code == launch.kernel.source.text
    assert code in fd.debug_output()
    assert "rows scheduler" in fd.last_scheduled_fusion_ir()
    assert "split" not in fd.last_scheduled_fusion_ir()
    assert "split" in fd.scheduled_fusion_ir_for([x], tensor_transforms=True)
    fd.execute([x])
    assert fd.debug_output() is None

    whole = fd.last_cuda_code(intrinsic_code=True)
    assert ".cuh>" not in whole
    assert compile_cubin(dataclasses.replace(launch.kernel.source, text=whole), "sm_80").registers


def test_only_nvfusers_option_names_are_taken():
    fd = define(lambda ops, x: -x, [x := torch.ones(2)])
    (y,) = fd.execute([x], _enable_options=["fuse_matmul"], _disable_options=["kernel_reuse"])
    assert y.tolist() == [-1, -1]
    with pytest.raises(RuntimeError, match="no option 'fuse_matmul'"):
        fd.execute([x], _disable_options=["fuse_matmul"])


def test_validate(device):
    x = torch.randn(4, 4096).to(device)
    fd = define(
        lambda ops, x: [ops.sum(x, [1]), ops.exp(x), ops.cast(x, DataType.BFloat16), x > 0], [x]
    )
    right = [x.double().sum(1), x.double().exp(), x, x > 0]
    assert fd.validate([x], right, {"save_repro_inputs": True}) is None
    assert fd.last_repro_script()
    summed, single, rounded, exact = fd.getValTolerances([x])
    assert exact == (0, 0) < single < summed < rounded
    for k, wrong in enumerate([right[0] + 0.01, right[1] * 1.0001, x * 1.05, x > 0.01]):
        with pytest.raises(AssertionError, match=f"Output {k} differs"):
            fd.validate([x], [*right[:k], wrong, *right[k + 1 :]])
    with pytest.raises(AssertionError, match="4 outputs, but got 1"):
        fd.validate([x], right[:1])
    with pytest.raises(AssertionError, match="shape"):
        fd.validate([x], [right[0][None], *right[1:]])


class Negation(FusionDefinition):
    def definition(self):
        self.x = self.define_tensor([-1])
        self.add_output(-self.x)


def test_a_hook_runs_once_for_each_layout_and_for_each_profile():
    fd, calls = Negation(), []
    fd.schedule = lambda: calls.append(fd.id())
    for length, profile, count in [(2, False, 1), (2, False, 1), (3, False, 2), (3, True, 3)]:
        fd.execute([torch.ones(length)], profile=profile)
        assert calls == [fd.id()] * count
    fd.multidevice_schedule = fd.schedule
    with pytest.raises(AssertionError, match="never both"):
        fd.execute([torch.ones(2)])


@pytest.mark.parametrize("hook", ["schedule", "multidevice_schedule"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda fd: fd.ops.neg(fd.x), "the definition is complete"),
        (lambda fd: fd.sched.swizzle(fd.x), "fd.sched.swizzle is not available"),
    ],
)
def test_a_hook_is_never_ignored(hook, body, message):
    fd, x = type("Scheduled", (Negation,), {hook: body})(), torch.randn(4)
    for use in (fd.execute, fd.execute, fd.cuda_code_for):
        with pytest.raises(RuntimeError, match=message):
            use([x])
    if hook == "schedule":
        assert_matches(fd.execute([x], override_user_schedule=True), -x.double())
    else:
        with pytest.raises(RuntimeError, match=message):
            fd.execute([x], override_user_schedule=True)


def test_a_hook_runs_for_an_empty_input_too():
    fd = Negation()
    fd.schedule = lambda: fd.ops.neg(fd.x)
    with pytest.raises(RuntimeError, match="the definition is complete"):
        fd.execute([torch.ones(0)])


def test_a_definition_that_was_never_recorded():
    with pytest.raises(NotImplementedError, match="override definition"):
        FusionDefinition().execute([])
