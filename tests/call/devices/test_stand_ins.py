"""Runtimes that need hardware, against stand-ins with their interfaces."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from board import Board
from faults import ZOO
from hardware import has_gpu, needs_nvcc

STAND_INS = ZOO / "stand_ins"


def test_the_manuals_adapter_runs_on_a_runtime_of_mlu_ops_shape(cli, write, repo, without_torch):
    page = (repo / "docs/mluop.md").read_text()
    (adapter,) = re.findall(r'```c title="adapter.c"\n(.*?)```', page, re.DOTALL)
    assert len(adapter.splitlines()) < 60
    library = write("adapter.c", adapter).with_name("libadapter.so")
    folders = [f"-I{repo}/runner/opcase/include", f"-I{STAND_INS}"]
    sources = [library.with_name("adapter.c"), STAND_INS / "mlu_op.c"]
    build = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", *folders, *sources, "-lm", "-o", library]
    subprocess.run(build, check=True)
    write(
        "refused.prototxt",
        """op_name: "mutual_information_forward" input { id: "opt_boundary" dtype: DTYPE_INT32 }
        expect_error { status: NOT_SUPPORTED message: "MLUOP_STATUS_NOT_SUPPORTED" }""",
    )
    cases = repo / "cases/mutual_information_forward"
    flags = ["--library", library, "--device=mlu"]
    files = [cases / "boundaries.prototxt", cases / "storage.prototxt", "refused.prototxt"]
    run = cli("run", *files, *flags, env=without_torch)
    assert run.code == 0 and len(run.passed) > 5, run.out
    assert "mutual_information_forward.refused/mlu" in run.passed
    short = cli("run", files[0], *flags, "--gtest_fail_fast", env={"SHORT_WORKSPACE": "1"})
    assert "the workspace was overrun by 4 bytes" in short.out


KERNELS = """
    #include <math.h>
    #include <opcase.h>
    int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data);

    static void absolute(void *data) {
      const OpcaseCall *call = data;
      for (int64_t i = 0; i < opcase_size(call->inputs[0]); i++)
        ((float *)call->outputs[0]->data)[i] = fabsf(((float *)call->inputs[0]->data)[i]);
    }
    static OpcaseStatus sound(OpcaseCall *call) {
      if (call->inputs[0]->device.device_type != OPCASE_CUDA) return OPCASE_ERROR;
      return cudaLaunchHostFunc(call->stream, absolute, call);
    }
    static OpcaseStatus stray(OpcaseCall *call) { return cudaLaunchHostFunc(0, absolute, call); }
    OPCASE_LIBRARY({"abs", "sound", sound, 0, OPCASE_ON_CUDA},
                   {"abs", "stray", stray, 0, OPCASE_ON_CUDA})
"""
has_own_runtime = any(list(Path(folder).glob("nvidia/*/lib/libcudart.so*")) for folder in sys.path)


@needs_nvcc
@pytest.mark.skipif(has_own_runtime, reason="the environment's own CUDA runtime comes first")
def test_cuda_needs_only_its_runtime(cli, write, tmp_path, without_torch):
    runtime = write("toolkit/lib64/libcudart.so", "")
    build = ["nvcc", "-shared", "-Xcompiler=-fPIC", "--cudart=none", "--no-device-link"]
    subprocess.run([*build, STAND_INS / "cudart.c", "-o", runtime], check=True)
    env = {**without_torch, "CUDA_HOME": str(tmp_path / "toolkit"), "CFLAGS": str(runtime)}
    write("cases/a.prototxt", 'op_name: "abs"')
    flags = ["--library", write("k.c", KERNELS), "--device=cuda", "--no-check=history"]
    run = cli("run", *flags, env=env)
    assert run.passed == ["abs.a/sound"], run.out
    assert "must be on call->stream" in run.failures["abs.a/stray"]
    # With a warm cache it would be 4, and with the launch 15.
    (timed,) = cli("bench", *flags, "--backend=sound", "--seconds=0", env=env).tests.values()
    assert float(timed["sound_median"]) == pytest.approx(10e-6)


@needs_nvcc
@pytest.mark.skipif(has_gpu, reason="needs a machine without a GPU")
def test_the_real_cuda_runtime_says_why_it_cannot_run(cli, without_torch):
    run = cli("run", "--device=cuda", env=without_torch)
    assert run.code == 2 and re.search("cuda is not available: .*CUDA.* (driver|device)", run.out)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def posing_as(torch, monkeypatch):
    """Opens the CPU as if it were an accelerator with this module."""
    from opcase.call.devices import pytorch
    from opcase.call.devices.accelerator import opened

    def device(module):
        waits = []
        monkeypatch.setattr(pytorch, "_BUSY_SIZE", 256)
        monkeypatch.setattr(torch, "get_device_module", lambda device: module)
        monkeypatch.setattr(torch.accelerator, "synchronize", waits.append)
        monkeypatch.setattr(pytorch, "_accelerator_kind", lambda: "cpu")
        monkeypatch.setattr(pytorch, "HOST", "another name")
        made = opened("other", lambda index: pytorch._declaration(torch.device("cpu")))
        assert waits
        return made

    return device


@pytest.mark.extras
def test_a_pytorch_device_without_streams_opens_and_cannot_delay(torch, posing_as):
    device = posing_as(torch.mps)
    assert (device.can_delay, device.stream_pointer) == (False, 0) and device.timer()
    with device.running():
        pass


@pytest.mark.extras
def test_any_pytorch_device_with_streams_delays_data_and_times_with_events(posing_as, monkeypatch):
    log = []

    @contextmanager
    def on(stream):
        log.append("on the stream")
        yield

    def event(enable_timing):
        return SimpleNamespace(record=lambda: log.append("event"), elapsed_time=lambda end: 0.01)

    module = SimpleNamespace(Stream=lambda device: SimpleNamespace(sycl_queue=7), stream=on)
    module.Event, module.get_device_properties = event, lambda d: SimpleNamespace(L2_cache_size=64)
    device = posing_as(module)
    assert device.can_delay and device.stream_pointer == 7
    memory, timer = device.allocate(4), device.timer()
    memory.image[:] = 1
    memory.upload()
    monkeypatch.setattr("torch.mm", lambda a, b: log.append(int(memory.handle.max())))
    vars(device.driver.declared)["_busy_seconds"] = 1
    with device.running([memory], timer):
        log.append("kernel")
    assert log == ["on the stream", 0xFF, 1, "event", "kernel", "event"]
    assert timer.seconds == pytest.approx(10e-6)


@pytest.mark.extras
def test_rocm_is_not_labelled_as_cuda(torch, monkeypatch):
    from torch.utils.dlpack import DLDeviceType

    from opcase.call.devices.pytorch import Torch

    def label(kind):
        return Torch(torch.device(kind), None).dlpack_type

    names = {"cpu": "CPU", "cuda": "CUDA", "mps": "Metal", "xpu": "OneAPI", "mtia": "ExtDev"}
    assert all(label(kind) == DLDeviceType[f"kDL{name}"] for kind, name in names.items())
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert label("cuda") == DLDeviceType.kDLROCM == 10


@pytest.mark.extras
def test_pytorch_on_a_device_that_it_lacks(torch, on_device, declared):
    import opcase

    @opcase.op(inputs={"x": "float32[n]"}, outputs={"y": "float32[n]"}, framework="torch")
    def doubled_in_torch(x):
        return 2 * x

    name = declared(Board)
    case = on_device(name, 'op_name: "doubled_in_torch"')
    assert case.run(lambda x: 2 * x.to_host(), device=name), "the reference stays on the host"
    verdict = case.run(lambda x: 2 * x, framework="torch")
    assert verdict.cause == "device" and "PyTorch cannot run the kernel" in verdict.message
