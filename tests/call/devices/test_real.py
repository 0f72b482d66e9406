"""OpenCL on a real driver, and a simulator in another process, with no PyTorch to import."""

import shutil
import subprocess
from ctypes.util import find_library
from importlib.util import find_spec
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"
OP = "mutual_information_forward"
# Its box stays inside the lattice even when it is read at the wrong width.
CASE = f"""op_name: "{OP}" size {{ name: "B" ints: 1 }}
    input {{ id: "opt_boundary" dtype: DTYPE_INT32 value_i: [1, 2, 5, 8] }}"""
EXPECTED = {
    "overruns": ("memory", "the output ans was overrun by 4 bytes"),
    "overwrites": ("memory", "the input px was modified"),
    "skips": ("values", "never written"),
    "narrow": ("values", "on the rerun with opt_boundary as int64"),
}

# The bundled cases, with fewer sizes, and without float64, for which PoCL would build twice more.
BUNDLED = (
    "--bundled",
    "--gtest_filter=-*.long*:*_S31_*:*_S32_*:*_T31_*:*_T32_*:*_S1_*:*_T1_*:*float64*:*_B3?/*",
)

needs_opencl = pytest.mark.skipif(not find_spec("pyopencl"), reason="needs pyopencl")


def replaced(text, *changes):
    for old, new in changes:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def check_faults(run):
    for fault, (cause, words) in EXPECTED.items():
        name = f"{OP}.a/{fault}"
        assert run.tests[name].get("cause") == cause and words in run.failures[name], run.out


@pytest.mark.extras
@needs_opencl
def test_the_opencl_example_passes_the_bundled_cases(cli, without_torch):
    plugin = EXAMPLES / "opencl/kernel.py"
    run = cli("run", *BUNDLED, "--plugin", plugin, "--device=opencl", env=without_torch)
    assert (run.code, run.skipped) == (0, []) and len(run.passed) > 50, run.out
    assert {test.get("not_run") for test in run.tests.values()} == {"fence", None}


@pytest.mark.extras
@needs_opencl
def test_faults_on_opencl_fail_for_their_causes(cli, write, without_torch):
    # One source has all the faults, since each build takes PoCL a second.
    source = replaced(
        (EXAMPLES / "opencl/kernel.cl").read_text(),
        ("long modified)", "long modified, long fault)"),
        (
            "  const bool is_inv",
            """if (fault == 3) {
                 global const int *row = (global const int *)(boundary + boundary_at.s0) + 4 * b;
                 s0 = row[0], t0 = row[1], s1 = row[2], t1 = row[3];
               }
               const bool is_inv""",
        ),
        (
            "  if (lane == 0) AT(ans",
            """if (fault == 0) AT(ans, 1, 0, 0) = 1;
               if (fault == 1) ((global F *)px)[px_at.s0 + 9] = 0;
               if (lane == 0 && fault != 2) AT(ans""",
        ),
    )
    write("kernel.cl", source)
    launcher = replaced(
        (EXAMPLES / "opencl/kernel.py").read_text(),
        ("*, spec, out):", "*, spec, out, fault=-1):"),
        ("*tensors, *sizes)", "*tensors, *sizes, np.int64(fault))"),
    )
    faults = f"""
for number, name in enumerate({list(EXPECTED)}):
    declared = dict(device="opencl", configs={{"fault": [number]}}, strides=False)
    opcase.kernel("{OP}", name, **declared)(forward)
"""
    write("cases/a.prototxt", CASE)
    flags = ["--plugin", write("kernel.py", launcher + faults), "--no-check=history"]
    run = cli("run", *flags, "--device=opencl", env=without_torch)
    check_faults(run)
    assert run.passed == [f"{OP}.a/opencl"]


@pytest.mark.extras
@needs_opencl
def test_work_on_another_opencl_queue_is_caught(on_device, monkeypatch):
    import pyopencl as cl

    import toy  # noqa: F401

    def copies(x, out, *, elsewhere):
        queue = cl.CommandQueue(x.device.context) if elsewhere else x.device.stream
        places = {"src_offset": x.offset, "dst_offset": out[0].offset}
        cl.enqueue_copy(queue, out[0].handle, x.handle, byte_count=x.size * x.itemsize, **places)
        queue.finish()

    # Long enough for a busy machine.
    monkeypatch.setattr("opcase.call.devices.accelerator.DELAY_SECONDS", 0.5)
    case, declared = on_device("opencl", 'op_name: "identity"'), {"strides": False}
    assert case.run(copies, device="opencl", configs={"elsewhere": [False]}, **declared)
    verdict = case.run(copies, device="opencl", configs={"elsewhere": [True]}, **declared)
    assert "must be on the device's stream" in verdict.message


@pytest.mark.extras
@needs_opencl
@pytest.mark.skipif(not find_library("OpenCL"), reason="needs libOpenCL")
def test_a_c_kernel_gets_opencls_own_objects_and_is_timed(cli, write, toy_plugin):
    library = write(
        "copy.c",
        """
        #include <opcase.h>
        int clEnqueueCopyBuffer(void *queue, void *from, void *to, size_t from_at, size_t to_at,
                                size_t bytes, int waits, void *events, void *event);

        static OpcaseStatus run(OpcaseCall *call) {
          const OpcaseTensor *x = call->inputs[0], *y = call->outputs[0];
          const size_t bytes = opcase_size(x) * x->dtype.bits / 8, at = call->workspace_offset;
          void *queue = call->stream, *scratch = call->workspace;
          return x->device.device_type != OPCASE_OPENCL ||
                 clEnqueueCopyBuffer(queue, x->data, scratch, x->byte_offset, at, bytes, 0, 0, 0) ||
                 clEnqueueCopyBuffer(queue, scratch, y->data, at, y->byte_offset, bytes, 0, 0, 0);
        }
        static OpcaseStatus size(OpcaseCall *call, size_t *bytes) {
          *bytes = opcase_size(call->inputs[0]) * call->inputs[0]->dtype.bits / 8;
          return OPCASE_OK;
        }
        OPCASE_LIBRARY({"identity", "cl", run, NULL, OPCASE_ON_DEVICE, size})
        """,
    )
    write("cases/a.prototxt", 'op_name: "identity"')
    flags = [toy_plugin, "--library", library, "--backend=cl", "--seconds=0", "--device=opencl"]
    run = cli("bench", *flags, env={"CFLAGS": "-l:libOpenCL.so.1"})
    assert run.code == 0 and "by the device's timer" in run.out, run.out


@pytest.fixture
def simulated(cli, write, tmp_path, without_torch):
    """Runs a command on the simulator, with these changes to its source."""

    def run(*arguments, changes=(), **env):
        folder = EXAMPLES / "simulator"
        source = write("simulator.c", replaced((folder / "simulator.c").read_text(), *changes))
        program = tmp_path / "simulator"
        subprocess.run(["cc", "-O1", f"-I{folder}", source, "-o", program, "-lm"], check=True)
        flags = ["--library", folder / "adapter.c", "--device=simulator"]
        return cli(*arguments, *flags, env={"SIMULATOR": str(program), **without_torch, **env})

    write("cases/a.prototxt", CASE)
    return run


def test_the_simulator_passes_the_bundled_cases(simulated):
    run = simulated("run", *BUNDLED)
    assert run.code == 0 and len(run.passed) > 50, run.out
    assert all("refusals" in name or "out_of_range" in name for name in run.skipped)


STORE = "store(l.ans, b, 0, 0, sum);"
CHANGES = {
    "overruns": (STORE, f"{STORE} store(l.ans, b + 1, 0, 0, sum);"),
    "overwrites": (STORE, f"{STORE} store(l.px, b, 1, 1, 0);"),
    "skips": (STORE, ""),
    "narrow": ("  return x.bits == 64 ? *(int64_t", "x.bits = 32; return 0 ? *(int64_t"),
    "strays": (STORE, f"{STORE} load(l.px, 1 << 20, 0, 0);"),
    "dies": (STORE, "abort();"),
}


@pytest.mark.parametrize("fault", CHANGES)
def test_faults_in_the_simulator_fail_for_their_causes(simulated, fault):
    crashes = {
        "strays": ("crash", "an access outside every block"),
        "dies": ("crash", "the simulator has gone"),
    }
    cause, words = (EXPECTED | crashes)[fault]
    run = simulated("run", changes=[CHANGES[fault]])
    name = f"{OP}.a/simulated"
    assert run.tests[name].get("cause") == cause and words in run.failures[name], run.out


def test_a_full_or_absent_simulator_says_so(simulated):
    full = simulated("run", changes=[("MOST_BLOCKS = 256", "MOST_BLOCKS = 3")])
    assert full.tests[f"{OP}.a/simulated"]["cause"] == "device"
    assert "allocate returned the status 3 (the board's memory is full)" in full.out
    absent = simulated("run", SIMULATOR="./nothing")
    assert absent.code == 2 and "cannot start the program that SIMULATOR names" in absent.out


def test_bench_reports_simulated_time(simulated):
    (test,) = simulated("bench", "--seconds=0").tests.values()
    # A nanosecond for each access: the row and ans, each point, and two for each edge.
    accesses = 5 + 5 * 7 + 2 * (5 * 6 + 4 * 7)
    assert float(test["simulated_median"]) == pytest.approx(accesses * 1e-9)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs c++")
def test_a_library_may_hold_a_device_alone(cli, write, without_torch):
    device = """
        #include <opcase.h>
        #include <stdlib.h>
        OPCASE_DEVICE("heap", [](void **m, size_t n) { return int(!(*m = malloc(n))); },
            [](void *m) { free(m); return 0; },
            [](void *m, const void *h, size_t n) { memcpy(m, h, n); return 0; },
            [](void *h, void *m, size_t n) { memcpy(h, m, n); return 0; }, [] { return 0; })
    """
    kernel = """
        import opcase
        opcase.kernel("abs", "k", device="heap")(lambda x: abs(x.to_host()))
    """
    write("cases/a.prototxt", 'op_name: "abs"')
    flags = ["--plugin", write("k.py", kernel), "--library", write("heap.cpp", device)]
    assert cli("run", *flags, "--device=heap", env=without_torch).passed == ["abs.a/k"]
    assert "needs `open`" in cli("run", *flags, "--device=heap:1").out


EVERY_FIELD = """
    #include <opcase.h>
    #include <stdlib.h>

    static struct { void *to, *from; size_t bytes; } queued[8];
    static int length, stream;
    static size_t copied;

    static int allocate(void **memory, size_t bytes) { return !(*memory = malloc(bytes)); }
    static int release(void *memory) { return free(memory), 0; }
    static int copy_in(void *to, const void *from, size_t n) { return !memcpy(to, from, n); }
    static int copy_out(void *to, void *from, size_t n) { return !memcpy(to, from, n); }
    static int start(int32_t index, void **own) { return *own = &stream, index != 3; }
    static int delay(double seconds) { return !(seconds > 0); }
    static int start_timer(void) { return 0; }
    static int stop_timer(double *seconds) { return *seconds = copied, 0; }
    static int queue_copy(void *to, void *from, size_t bytes) {
      queued[length].to = to, queued[length].from = from, queued[length++].bytes = copied = bytes;
      return 0;
    }
    static int drain(void) {
      for (int i = 0; i < length; i++) memcpy(queued[i].to, queued[i].from, queued[i].bytes);
      return length = 0;
    }
    OPCASE_DEVICE("whole", allocate, release, copy_in, copy_out, drain, .open = start,
                  .flags = OPCASE_HANDLES, .alignment = 512, .dlpack_type = 7,
                  .start_timer = start_timer, .stop_timer = stop_timer, .queue_delay = delay,
                  .queue_copy = queue_copy, .cache_size = 123)

    #define AT(tensor) ((float *)((char *)(tensor)->data + (tensor)->byte_offset))
    static OpcaseStatus hasty(OpcaseCall *call) {
      const OpcaseTensor *x = call->inputs[0];
      if (call->stream != &stream || x->device.device_type != 7 || x->device.device_id != 3 ||
          !x->byte_offset || x->byte_offset % 512)
        return OPCASE_ERROR;
      int64_t count = 0;
      for (int64_t i = 0; i < x->shape[0]; i++) count += AT(x)[i] > 0;
      call->allocate(0, &count);
      for (int64_t i = 0, at = 0; i < x->shape[0]; i++)
        if (AT(x)[i] > 0) AT(call->outputs[0])[at++] = AT(x)[i];
      return OPCASE_OK;
    }
    static OpcaseStatus patient(OpcaseCall *call) { return drain(), hasty(call); }
    OPCASE_LIBRARY({"positives", "hasty", hasty, .flags = OPCASE_ON_DEVICE},
                   {"positives", "patient", patient, .flags = OPCASE_ON_DEVICE})
"""


def test_every_field_of_a_c_device_takes_effect(cli, write):
    op = """
        import opcase

        @opcase.op(inputs={"x": "float32[n]"}, outputs={"y": "float32[?]"}, defaults={"n": 20})
        def positives(x):
            return x[x > 0]
    """
    write("cases/a.prototxt", 'op_name: "positives"')
    flags = ["--plugin", write("op.py", op), "--library", write("k.c", EVERY_FIELD)]
    run = cli("run", *flags, "--device=whole:3")
    assert run.tests["positives.a/patient"]["not_run"] == "misaligned, fence", run.out
    assert run.failed == ["positives.a/hasty"] and "must be on call->stream" in run.out
    timed = cli("bench", *flags, "--device=whole:3", "--backend=patient", "--seconds=0")
    assert timed.tests["positives.a"]["patient_median"] == "123"
