import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

TUNABLE = """
    #include <opcase.h>
    #include "gain.h"

    static OpcaseStatus size(OpcaseCall *call, size_t *bytes) {
      *bytes = sizeof(float) * opcase_size(call->inputs[0]);
      return OPCASE_OK;
    }

    static OpcaseStatus run(OpcaseCall *call) {
      const OpcaseTensor *x = call->inputs[0], *y = call->outputs[0];
      const OpcaseParam *offsets = opcase_param(call, "offsets");
      if (!opcase_has_dtype(x, OPCASE_FLOAT, 32))
        return opcase_fail(call, OPCASE_NOT_SUPPORTED, "x has %d bits", x->dtype.bits);
      float *scratch = (float *)call->workspace;
      for (int64_t i = 0; i < x->shape[0]; i++) {
        float value = ((float *)x->data)[i * x->strides[0]];
        if (!strcmp(opcase_param(call, "mode")->strings[0], "square")) value *= value;
        scratch[i] = value * GAIN * opcase_param(call, "gain")->floats[0];
        for (int64_t k = 0; k < offsets->count; k++) scratch[i] += offsets->ints[k];
        ((float *)y->data)[i * y->strides[0]] =
            opcase_param(call, "flip")->ints[0] ? -scratch[i] : scratch[i];
      }
      return OPCASE_OK;
    }

    OPCASE_LIBRARY({"tunable", "c", run, "count == 1", OPCASE_STRIDES, size})
"""


@pytest.fixture
def run(cli, write, toy_plugin, tmp_path):
    write("gain.h", "#define GAIN 1\n")
    write(
        "cases/a.prototxt",
        """op_name: "tunable"
        variant { name: "all" param { name: "gain" floats: 0.5 } param { name: "flip" bools: true }
            param { name: "mode" strings: "square" } param { name: "offsets" ints: [1, 2] } }
        variant { name: "outside" param { name: "count" ints: 2 } }
        variant { name: "refused" input { id: "x" dtype: DTYPE_HALF }
            expect_error { status: NOT_SUPPORTED message: "16 bits" } }""",
    )

    def with_library(library, *flags, **env):
        env["OPCASE_CACHE_DIR"] = str(tmp_path / "cache")
        return cli("run", toy_plugin, "--library", library, "--backend=c", *flags, env=env)

    return with_library


@pytest.mark.parametrize("name", ["k.c", "k.cpp"])
def test_sources_are_compiled_and_get_typed_parameters(run, write, name):
    done = run(write(name, TUNABLE))
    assert (done.passed, done.skipped) == (
        ["tunable.a_all/c", "tunable.a_refused/c"],
        ["tunable.a_outside/c"],
    )


def test_the_cache_is_safe_to_share_and_follows_headers(run, write, tmp_path):
    source = write("k.c", TUNABLE)
    with ThreadPoolExecutor() as threads:
        runs = list(threads.map(lambda n: run(source, f"--gtest_output=xml:{n}.xml"), range(3)))
    assert [done.code for done in runs] == [0, 0, 0]
    assert len(list((tmp_path / "cache").glob("k-*.so"))) == 1
    write("gain.h", "#define GAIN 2\n")
    assert run(source).code == 1


def test_a_prebuilt_library_needs_no_compiler(run, cli, write, tmp_path):
    include = cli("include-dir").out.strip()
    command = [
        "cc",
        "-Wall",
        "-Werror",
        "-shared",
        "-fPIC",
        f"-I{include}",
        write("k.c", TUNABLE),
        "-o",
        "libk.so",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert run("libk.so", CC="no-such-compiler").code == 0
    missing = run("k.c", CC="no-such-compiler")
    assert missing.code == 2 and "no compiler" in missing.out


def test_the_native_backend_is_skipped_without_a_compiler(cli, write):
    write("cases/a.prototxt", 'op_name: "mutual_information_forward"')
    run = cli("run", "--backend=native", "--backend=numpy", env={"CC": "no-such-compiler"})
    assert (run.code, len(run.skipped)) == (0, 1) and "no compiler" in run.out


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("int main( {", "bad.c:1"),
        ("int other;", "does not export opcase_library"),
        ("int v[4] = {99}; void *opcase_library(void) { return v; }", "ABI version 99"),
        ("void *opcase_library(void) { return *(void *volatile *)8; }", "SIGSEGV"),
    ],
)
def test_a_bad_library_is_misuse(run, write, source, words):
    done = run(write("bad.c", source))
    assert done.code == 2 and words in done.out


def test_a_crash_shows_the_line_and_what_was_printed(run, write):
    crashing = TUNABLE.replace(
        "float *scratch =", 'printf("so far"); *(volatile int *)8 = 1;\n float *scratch ='
    )
    failure = run(write("k.c", crashing)).failures["tunable.a_all/c"]
    line = crashing[: crashing.index("so far")].count("\n") + 1
    assert "SIGSEGV" in failure and f"k.c:{line}" in failure and "so far" in failure


@pytest.mark.parametrize("index", ["-1", "x->shape[0]"])
def test_a_stray_read_faults_on_a_protected_page(run, write, index):
    source = write(
        "k.c",
        TUNABLE.replace(
            "float *scratch =", f"(void)((volatile float *)x->data)[{index}]; float *scratch ="
        ),
    )
    assert "protected page" in run(source).failures["tunable.a_all/c"]
    assert run(source, "--no-check=fence").code == 0


def test_a_crash_names_the_inputs_that_were_null(cli, write, toy_plugin, tmp_path):
    source = """
        #include <opcase.h>
        static OpcaseStatus run(OpcaseCall *call) { return call->inputs[1]->ndim; }
        OPCASE_LIBRARY({"affine", "c", run})
    """
    write("k.c", source)
    write("cases/a.prototxt", 'op_name: "affine"')
    env = {"OPCASE_CACHE_DIR": str(tmp_path / "cache")}
    run = cli("run", toy_plugin, "--library=k.c", "--backend=c", env=env)
    assert 'no bias; if the kernel needs that, add "bias.present"' in run.failures["affine.a/c"]
