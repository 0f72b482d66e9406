"""Time the `native` mutual information kernels beside a scalar C loop with libm.

    python benchmarks/native_mutual_information.py [--vector-bytes 64|32|16]

Both are compiled with -O2, called through the C ABI on the same float32 inputs, and must agree.
A time is the shortest wall time of one call, over rounds in which the contenders take turns.
The last column is the time to only read the inputs and write the outputs, on one thread.
"""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
SHAPES = [(2, 380, 380), (32, 100, 500)]
NAMES = ("px", "py", "p", "ans", "ans_grad", "px_grad", "py_grad")
PASSES = {"forward": ("p", "ans"), "backward": ("px_grad", "py_grad")}
CONTENDERS = [("scalar", 1), ("native", 1), ("native", 2)]
# Streaming leaves nonsense in p, so it goes before the contenders, which put that right.
TIMED = [("streaming", 1), *CONTENDERS]
CALLS_IN_A_TURN = {"scalar": 2, "native": 8, "streaming": 8}


def build(source, folder, *flags):
    target = Path(folder, f"{Path(source).stem}.so")
    command = [os.environ.get("CC", "cc"), "-O2", "-fPIC", "-shared", "-pthread", *flags]
    command += [f"-I{ROOT / 'runner/opcase/include'}", source, "-o", target, "-lm"]
    subprocess.run(command, check=True)
    library = ctypes.CDLL(str(target))
    library.opcase_library.restype = ctypes.c_void_p
    return library


def make_tensors(B, S, T):
    rng = np.random.default_rng(0)
    px = rng.uniform(-1.5, 1.5, (B, S, T + 1)).astype(np.float32)
    py = rng.uniform(-1.5, 1.5, (B, S + 1, T)).astype(np.float32)
    p = np.zeros((B, S + 1, T + 1), np.float32)
    ans, ans_grad = np.zeros(B, np.float32), np.ones(B, np.float32)
    arrays = (px, py, p, ans, ans_grad, np.zeros_like(px), np.zeros_like(py))
    return dict(zip(NAMES, arrays, strict=True))


def take_turn(libraries, shape, name, tensors, library, threads):
    """The shortest of a few calls, in seconds."""
    times = (ctypes.c_double * CALLS_IN_A_TURN[library])()
    table = ctypes.c_void_p(libraries[library].opcase_library())
    data = (ctypes.c_void_p * len(NAMES))(*(tensors[key].ctypes.data for key in NAMES))
    arguments = (table, name == "backward", threads, *shape, data, len(times), times)
    if status := libraries["scalar"].time_kernel(*arguments):
        sys.exit(f"{library} {name} returned status {status}")
    return min(times)


def check_agreement(libraries, shape, name, tensors):
    results = []
    for contender in CONTENDERS:
        for output in PASSES[name]:
            tensors[output].fill(np.nan)
        take_turn(libraries, shape, name, tensors, *contender)
        results.append(np.concatenate([tensors[output].ravel() for output in PASSES[name]]))
    # Two edges' shares sum to 1 only within a rounding of p, and a path has hundreds of edges.
    for result in results[1:]:
        np.testing.assert_allclose(result, results[0], rtol=2e-3, atol=1e-4, equal_nan=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--vector-bytes",
        choices=["64", "32", "16"],
        default="64",
        help="the widest vectors to use: AVX-512, AVX2 or the portable code",
    )
    parser.add_argument("--seconds", type=float, default=15, help="how long to measure")
    options = parser.parse_args()
    native = ROOT / "kernels/opcase_kernels/mutual_information/native.c"
    streaming = Path(__file__).with_name("streaming_mutual_information.c")
    with tempfile.TemporaryDirectory() as folder:
        libraries = {
            "scalar": build(Path(__file__).with_name("scalar_mutual_information.c"), folder),
            "native": build(native, folder, f"-DMI_MAX_VECTOR_BYTES={options.vector_bytes}"),
            "streaming": build(streaming, folder, "-O3", "-march=native"),
        }
    tensors = {shape: make_tensors(*shape) for shape in SHAPES}
    lines = [(shape, name, tensors[shape]) for shape in SHAPES for name in PASSES]
    for line in lines:
        check_agreement(libraries, *line)
    rounds, deadline = [], time.monotonic() + options.seconds
    while not rounds or time.monotonic() < deadline:
        rounds.append([[take_turn(libraries, *line, *who) for who in TIMED] for line in lines])
    print("B,S,T       pass      scalar ms  native ms  ratio  2 threads ms  gain  streaming ms")
    for (shape, name, _), times in zip(lines, 1e3 * np.min(rounds, 0), strict=True):
        streamed, scalar, one, two = times
        print(
            f"{','.join(map(str, shape)):<12}{name:<9}{scalar:10.3f} {one:10.3f}"
            f" {scalar / one:5.1f}x {two:13.3f} {one / two:4.2f}x {streamed:13.3f}"
        )


if __name__ == "__main__":
    main()
