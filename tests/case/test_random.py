import ctypes
import hashlib
import platform
import subprocess

import numpy as np
import pytest

import opcase
from opcase.arrays.dtypes import narrowed
from opcase.arrays.rng import log_float32
from opcase.case.upstream_random import UpstreamRng

on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="MLU-OPS uses glibc")


def drawn(load, dtype, data, count=4):
    tensor = f'id: "x" dtype: DTYPE_{dtype} shape {{ dims: {count} }} random_data {{ {data} }}'
    return load(f'op_name: "identity" input {{ {tensor} }}')[0].inputs()["x"]


def test_upstreams_check_values(load):
    uniform = "seed: 23 distribution: UNIFORM lower_bound: -1 upper_bound: 1"
    expected = np.float32([-0.999639988, -0.949261725, -0.242155194, 0.0979061127])
    assert drawn(load, "FLOAT", uniform).tolist() == expected.tolist()
    assert drawn(load, "DOUBLE", uniform, 2).tolist() == [-0.949261746321881, 0.09790606841149607]
    gaussian = drawn(load, "FLOAT", "seed: 23 distribution: GAUSSIAN mu: 0 sigma: 1", 3)
    assert gaussian.tolist() == np.float32([0.868603945, -2.14835382, 0.199092388]).tolist()


@pytest.mark.parametrize(
    ("dtype", "extra", "expected"),
    [
        ("INT32", "", [-10, -10, -3, 0]),
        ("INT8", "", [-10, -9, -2, 1]),
        ("INT8", "convert_dtype: true", [-10, -10, -3, 0]),
        ("UINT8", "", [246, 246, 253, 0]),
        ("UINT64", "", [9, 9, 2, 0]),
    ],
)
def test_draws_become_integers_as_upstream_rounds_them(load, dtype, extra, expected):
    assert (
        drawn(load, dtype, f"seed: 23 lower_bound: -10 upper_bound: 10 {extra}").tolist()
        == expected
    )


@on_glibc
@pytest.mark.parametrize("kind", ["float", "double"])
def test_matches_libstdcxx(write, kind):
    source = write(
        "draw.cpp",
        f"""
        #include <cmath>
        #include <cstdio>
        #include <random>
        using T = {kind};
        template <class D> void draw(D distribution) {{
          std::default_random_engine engine(-5);
          for (int i = 0; i < 70000; i++) {{
            T x = distribution(engine);
            fwrite(&x, sizeof x, 1, stdout);
          }}
        }}
        int main() {{
          draw(std::uniform_real_distribution<T>(-2.5, std::nextafter(T(7), T(0))));
          draw(std::normal_distribution<T>(1.5, 3));
        }}""",
    )
    program = source.with_suffix("")
    subprocess.run(["g++", "-ffp-contract=off", source, "-o", program], check=True)
    double = kind == "double"
    ours = (
        UpstreamRng(-5, double).uniform(-2.5, 7, 70000),
        UpstreamRng(-5, double).normal(1.5, 3, 70000),
    )
    assert subprocess.check_output(program) == b"".join(part.tobytes() for part in ours)


@on_glibc
def test_log_matches_the_c_library():
    logf = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(("logf", ctypes.CDLL("libm.so.6")))
    values = (opcase.Rng("log").uniform(0, 1, 20000) ** 3).astype(np.float32)
    assert log_float32(values).tolist() == [logf(value) for value in values.tolist()]


def test_unseeded_data_is_the_same_on_every_machine_and_version(load):
    gaussian = drawn(load, "DOUBLE", "distribution: GAUSSIAN", 5000)
    uniform = load('op_name: "identity" size { name: "dims" ints: 5000 }')[0].inputs()["x"]
    assert abs(gaussian.mean()) < 0.05 and abs(gaussian.std() - 1) < 0.05
    assert abs(uniform.mean()) < 0.03
    digest = hashlib.sha256(gaussian.tobytes() + uniform.tobytes()).hexdigest()
    assert digest[:16] == "98c042eb5e6f59d1"


def test_normal_numbers_that_all_the_cores_draw_are_those_of_one():
    rng = opcase.Rng(1)
    drawn = rng.normal(0, 1, 3_500_001).tobytes() + rng.random(3).tobytes()
    assert hashlib.sha256(drawn).hexdigest()[:16] == "274e03ede1f5cc7e"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
def test_a_large_array_is_rounded_as_a_small_one_is(dtype):
    values = opcase.Rng(2).uniform(-100, 100, (9, 300_001))
    rows = [
        narrowed(row[at : at + 1000], dtype) for row in values for at in range(0, 300_001, 1000)
    ]
    assert narrowed(values, dtype).tobytes() == np.concatenate(rows).tobytes()


def test_a_hooks_generator_has_numpys_random():
    values = opcase.Rng(1).random((50, 4))
    assert values.shape == (50, 4) and 0 <= values.min() < 0.1 and 0.9 < values.max() < 1


def test_only_a_shared_seed_gives_two_tensors_the_same_values(load):
    def pair(data):
        inputs = "".join(
            f'input {{ id: "{name}" random_data {{ {data} }} }}' for name in ("total", "x")
        )
        return load(f'op_name: "accumulate" {inputs}')[0].inputs().values()

    assert np.array_equal(*pair("seed: 4"))
    assert not np.array_equal(*pair(""))


def test_sprinkled_values(load):
    x = drawn(load, "FLOAT", "sprinkle { value: -inf share: 0.25 }", 4000)
    assert 900 < np.isneginf(x).sum() < 1100
