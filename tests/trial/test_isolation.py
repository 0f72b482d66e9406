"""What one kernel does to its process changes no other test's verdict."""

import os
import platform

import numpy as np
import pytest

import opcase

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="sets x86's control registers")

SUBNORMAL_LOG = """op_name: "log"
    input { id: "x" shape { dims: 2 } dtype: DTYPE_FLOAT value_f: [1e-40, 2] }"""
FLUSHING_LIBRARY = """
    #include <math.h>
    #include <xmmintrin.h>
    #include <opcase.h>

    /* What linking with -ffast-math adds. */
    __attribute__((constructor)) static void flush(void) { _mm_setcsr(_mm_getcsr() | 0x8040); }

    static OpcaseStatus logarithm(OpcaseCall *call, float smallest) {
      const float *x = call->inputs[0]->data;
      for (int i = 0; i < 2; i++)
        ((float *)call->outputs[0]->data)[i] = x[i] < smallest ? -INFINITY : log(x[i]);
      return OPCASE_OK;
    }
    static OpcaseStatus right(OpcaseCall *call) { return logarithm(call, 0); }
    static OpcaseStatus wrong(OpcaseCall *call) { return logarithm(call, 1.2e-38f); }
    #define NATURAL "log_base == 'MLUOP_LOG_E'"
    OPCASE_LIBRARY({"log", "right", right, NATURAL}, {"log", "wrong", wrong, NATURAL})
"""


@on_x86
@pytest.mark.parametrize("where", [[], ["--in-process"]])
def test_a_library_that_flushes_as_it_loads_does_not_flush_the_reference(cli, write, where):
    write("cases/a.prototxt", SUBNORMAL_LOG)
    run = cli("run", "--library", write("fast.c", FLUSHING_LIBRARY), *where)
    assert (run.passed, run.failed) == (["log.a/right"], ["log.a/wrong"])
    assert "flush-to-zero" in run.tests["log.a/right"]["warnings"]


@on_x86
@pytest.mark.extras
def test_the_callers_own_flushing_is_set_aside_and_given_back(judge, load):
    import torch

    def flushing(x):
        return np.where(x < 1.2e-38, -np.inf, np.log(x)).astype(np.float32)

    torch.set_flush_denormal(True)
    try:
        right, wrong = judge(SUBNORMAL_LOG, lambda x: np.log(x)), judge(SUBNORMAL_LOG, flushing)
        expected = load(SUBNORMAL_LOG)[0].expected()["y"]
        still_flushes = np.float32(1e-30) * np.float32(1e-10) == 0
    finally:
        torch.set_flush_denormal(False)
    assert right and "flush-to-zero" in right.warnings[0]
    assert wrong.cause == "values"
    assert expected[0] == pytest.approx(-92.103, abs=1e-3)
    assert still_flushes


CHANGING_LIBRARY = """
    #include <fpu_control.h>
    #include <xmmintrin.h>
    #include <opcase.h>

    static OpcaseStatus copy(OpcaseCall *call) {
      memcpy(call->outputs[0]->data, call->inputs[0]->data, 4 * opcase_size(call->inputs[0]));
      return OPCASE_OK;
    }
    static OpcaseStatus flushes(OpcaseCall *call) {
      _mm_setcsr(_mm_getcsr() | 0x8000);
      return copy(call);
    }
    static OpcaseStatus narrows_x87(OpcaseCall *call) {
      fpu_control_t word = (_FPU_DEFAULT & ~_FPU_EXTENDED) | _FPU_DOUBLE;
      _FPU_SETCW(word);
      return copy(call);
    }
    static OpcaseStatus restores(OpcaseCall *call) {
      unsigned before = _mm_getcsr();
      flushes(call);
      _mm_setcsr(before | 0x3F); /* the flags of what has happened are no modes */
      return OPCASE_OK;
    }
    OPCASE_LIBRARY({"stunt", "flushes", flushes}, {"stunt", "narrows_x87", narrows_x87},
                   {"stunt", "restores", restores})
"""


@on_x86
def test_a_call_that_leaves_the_floating_point_state_changed_fails(cli, write, toy_plugin):
    write("cases/a.prototxt", 'op_name: "stunt"')
    command = ["run", toy_plugin, "--library", write("changing.c", CHANGING_LIBRARY)]
    run = cli(*command)
    assert run.passed == ["stunt.a/restores", "stunt.a/toy"]
    assert {run.tests[name]["cause"] for name in run.failed} == {"float-state"}
    assert "flush-to-zero in MXCSR" in run.failures["stunt.a/flushes"]
    assert "precision in the x87 control word" in run.failures["stunt.a/narrows_x87"]
    assert cli(*command, "--no-check=float-state").code == 0


def test_a_kernel_or_a_plugin_that_changes_folder_fails_no_other_test(cli, write):
    plugin = """
        import os, numpy, opcase
        os.chdir("cases")
        opcase.kernel("sqrt", "wanders")(lambda x: os.chdir("/") or numpy.sqrt(x))
    """
    write("wanders.py", plugin)
    for name in "ab":
        write(f"cases/{name}.prototxt", 'op_name: "sqrt"')
    assert len(cli("run", "--plugin=wanders.py").passed) == 2


def test_numpys_error_state_stays_with_the_kernel_that_set_it(load):
    seen, before, folder = [], np.geterr(), os.getcwd()

    @opcase.kernel("sqrt", "sets_errors")
    def sets_errors(x):
        seen.append(np.geterr()["divide"])
        if len(seen) == 1:
            np.seterr(divide="raise")
            os.chdir("/")
        return np.sqrt(x)

    assert load('op_name: "sqrt"')[0].run("sets_errors")
    assert (np.geterr(), os.getcwd()) == (before, folder)
    assert set(seen[1:]) == {"raise"}


@pytest.mark.extras
def test_torchs_defaults_stay_with_the_kernel_that_set_them(judge):
    import torch

    def sets_defaults(x, bias):
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("medium")
        return 2 * x

    def uses_default(x, bias):
        return x * torch.full(x.shape, 2.0)

    try:
        assert judge('op_name: "affine"', sets_defaults, framework="torch")
        assert judge('op_name: "affine"', uses_default, framework="torch")
        assert torch.get_float32_matmul_precision() == "highest"
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


@pytest.mark.extras
def test_jax_keeps_its_default_float_type(judge):
    import jax
    import jax.numpy as jnp

    def by_ones(x, lengths):
        kept = jnp.arange(x.shape[1]) < lengths[:, None]
        return (x * jnp.where(kept, jnp.ones(x.shape), 0)).sum(axis=1)

    wide = 'op_name: "identity" input { id: "x" dtype: DTYPE_DOUBLE }'
    assert judge(wide, lambda x: x * jnp.ones(()), framework="jax")
    assert not jax.config.jax_enable_x64
    if not hasattr(jax.config, "jax_explicit_x64_dtypes"):
        pytest.skip("in this JAX, int64 arrays need float64 as the default type")
    for lengths in ("", 'input { id: "lengths" dtype: DTYPE_INT64 }'):
        case = f'op_name: "ragged_sum" {lengths}'
        verdict = judge(case, jax.jit(by_ones), framework="jax", nan_safe=False)
        assert verdict, verdict.message


@pytest.mark.extras
def test_a_jax_kernel_must_run_on_the_named_device(cli, write):
    plugin = """
        import jax, numpy, opcase
        for backend, kernel in {
            "there": lambda x: jax.numpy.sqrt(x),
            "elsewhere": lambda x: jax.numpy.sqrt(jax.device_put(x, jax.devices("cpu")[0])),
            "on_the_host": lambda x: numpy.sqrt(numpy.asarray(x)),
        }.items():
            opcase.kernel("sqrt", backend, framework="jax")(kernel)
    """
    write("cases/a.prototxt", 'op_name: "sqrt"')
    two_devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    run = cli("run", "--plugin", write("k.py", plugin), "--device=cpu:1", env=two_devices)
    assert run.passed == ["sqrt.a/there"] and len(run.failed) == 2, run.out
    assert "y is on the device cpu:0, but must be on cpu:1" in run.failures["sqrt.a/elsewhere"]


@pytest.mark.extras
def test_every_call_of_a_compiled_function_runs_compiled(load):
    import torch

    compiled_calls, calls = [], []

    def counting_compiler(graph, examples):
        return lambda *inputs: compiled_calls.append(1) or graph(*inputs)

    double = torch.compile(lambda x: 2 * x, backend=counting_compiler, dynamic=False)
    opcase.kernel("affine", "compiled", framework="torch")(
        lambda x, bias: calls.append(1) or double(x)
    )
    limit = torch._dynamo.config.cache_size_limit
    cases = load('op_name: "affine" sweep { name: "cols" range { start: 2 stop: 8 } }')
    assert all(case.run("compiled") for case in cases)
    assert len(compiled_calls) == len(calls) > 3 * limit
    assert torch._dynamo.config.cache_size_limit == limit
