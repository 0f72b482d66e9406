"""The types of under eight bits, and the fnuz types: their codes, their packing, and bad input."""

import json

import ml_dtypes
import numpy as np
import pytest

import opcase
from opcase.arrays.dtypes import DTYPES, PACKED, every_value, float_limits, numpy_dtype
from opcase.arrays.packing import packed, unpacked

CODES = sorted(PACKED)
FNUZ = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3b11fnuz"]


@opcase.op(
    inputs={"q": "Q[rows, n]"}, outputs={"y": "float32[rows, n]"}, dtypes={"Q": CODES + FNUZ}
)
def decoded(q):
    return q * 1.0


@opcase.op(
    inputs={"x": "float32[rows, n]"}, outputs={"q": "Q[rows, n]"}, dtypes={"Q": CODES + FNUZ}
)
def encoded(x, *, spec):
    return np.rint(3 + 3 * x) if "int" in spec["q"].dtype else 7 * x


@opcase.op(inputs={"q": "int4[rows, n]"}, outputs={"total": "int32[rows]"}, defaults={"n": 12})
def weighted_nibbles(q):
    return q @ np.arange(q.shape[1])


def by_hand(stored, dtype):
    """Each row as one little-endian number, cut into fields."""
    width = DTYPES[dtype].bits
    numbers = [int.from_bytes(bytes(row.tolist()), "little") for row in stored]
    fields = range(0, 8 * stored.shape[1], width)
    codes = np.array([[n >> at & 2**width - 1 for at in fields] for n in numbers], np.uint8)
    return codes.view(getattr(ml_dtypes, dtype))


def decode(q, *, spec):
    dtype = spec["q"].dtype
    return (by_hand(q, dtype) if dtype in PACKED else q).astype(np.float32)


def encode(x, *, spec):
    return spec["q"].from_logical(encoded(x, spec=spec).astype(numpy_dtype(spec["q"].dtype)))


def swapped(stored):
    return stored >> 4 | stored << 4


@pytest.mark.parametrize(
    ("dtype", "exponent_bits", "bias", "largest"),
    [
        ("float4_e2m1fn", 2, 1, 6),
        ("float6_e2m3fn", 2, 1, 7.5),
        ("float6_e3m2fn", 3, 3, 28),
        ("float8_e4m3fnuz", 4, 8, 240),
        ("float8_e5m2fnuz", 5, 16, 57344),
    ],
)
def test_every_code_has_the_value_that_its_formula_gives(dtype, exponent_bits, bias, largest):
    width = DTYPES[dtype].bits
    fraction_bits, wanted = width - 1 - exponent_bits, []
    for code in range(2**width):
        exponent, fraction = divmod(code % 2 ** (width - 1), 2**fraction_bits)
        size = (bool(exponent) + fraction / 2**fraction_bits) * 2.0 ** (max(exponent, 1) - bias)
        wanted.append(-size if code >> width - 1 else size)
    if dtype in FNUZ:
        wanted[0x80] = np.nan
    np.testing.assert_array_equal(every_value(dtype), wanted)
    assert np.nanmax(wanted) == largest


@pytest.mark.parametrize("dtype", CODES)
def test_packing_is_little_endian_and_loses_nothing(dtype):
    rng = np.random.default_rng(0)
    for rows, size in rng.integers(1, 9, (20, 2)):
        stored = rng.integers(0, 256, (rows, 3 * size), np.uint8)
        values = unpacked(stored, dtype)
        assert values.tobytes() == by_hand(stored, dtype).tobytes()
        assert np.array_equal(packed(values), stored)


@pytest.mark.extras
@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn"])
def test_onnx_packs_the_same_bytes(dtype):
    helper = pytest.importorskip("onnx.numpy_helper")
    values = np.arange(16, dtype=np.uint8)[::-1].copy().view(numpy_dtype(dtype))
    assert helper.from_array(values).raw_data == packed(values).tobytes()


@pytest.mark.parametrize("dtype", CODES + FNUZ)
def test_right_kernels_pass_in_both_directions(dtype):
    for op, kernel in (("decoded", decode), ("encoded", encode)):
        case = opcase.make_case(op, Q=dtype)
        for verdict in (case.run(kernel), case.run("reference")):
            assert (verdict.status, verdict.warnings) == ("passed", ()), verdict.message


def test_the_wrong_order_is_named_for_inputs_and_outputs():
    total = opcase.make_case("weighted_nibbles").run(
        lambda q: weighted_nibbles(by_hand(swapped(q), "int4").astype(int)).astype(np.int32)
    )
    case = opcase.make_case("encoded", Q="float4_e2m1fn")
    codes = case.run(lambda x, *, spec: swapped(encode(x, spec=spec)))
    assert "q packed in the wrong order" in total.message
    assert "q packed in the wrong order" in codes.message


def test_codes_are_judged_and_shown_as_values():
    x = np.array([[0.25, 2.5, -0.01, 9, 1.3, 3]], np.float64)
    case = opcase.make_case("encoded", Q="float4_e2m1fn", x=np.float32(np.tile(x, 2) / 7))

    def as_codes(*values):
        return packed(np.array([values * 2], ml_dtypes.float4_e2m1fn))

    case.check(as_codes(0, 2, -0.0, 6, 1.5, 3))
    case.check(as_codes(0.5, 3, 0, 6, 1.5, 3))  # the other side of each tie, and the other zero
    with pytest.raises(AssertionError, match=r"first at \[0, 4\]: got 1, expected 1.3"):
        case.check(as_codes(0, 2, 0, 6, 1, 3))


@pytest.mark.parametrize("dtype", ["int4", "float6_e3m2fn", "float8_e4m3fnuz"])
def test_buffers_are_poisoned_and_guarded(dtype):
    def lazy(x, *, spec, out):
        out[0][:-1] = encode(x, spec=spec)[:-1]

    def overruns(x, *, spec, out):
        out[0][...] = encode(x, spec=spec)
        np.lib.stride_tricks.as_strided(out[0][-1], [out[0].shape[1] + 1])[-1] = 1

    case = opcase.make_case("encoded", Q=dtype)
    assert "never written" in case.run(lazy).message
    assert "overrun by 1 byte" in case.run(overruns).message


def test_an_unpacked_or_miscounted_output_says_what_is_wanted():
    verdict = opcase.make_case("encoded", Q="int4", n=8).run(lambda x: x.astype(np.uint8))
    assert "must have [5, 4], which is int4[5, 8] packed" in verdict.message


def test_sweeps_move_whole_rows_and_drop_what_does_not_pack(load):
    cases = load(
        """op_name: "decoded" on_invalid: DROP
        sweep { name: "Q" dtypes: [DTYPE_UINT4, DTYPE_FLOAT6_E2M3FN] }
        sweep { name: "n" ints: [0, 3, 6, 8] }
        sweep { name: "q.strides" strings: ["padded", "transposed", "reversed"] }"""
    )
    assert len(cases) == 15
    assert [case.name for case in cases if not case.run(decode)] == []
    assert cases[-1].inputs()["q"].strides == (-6, 1)


@pytest.mark.parametrize(
    ("dtype", "rest", "words"),
    [
        ("INT4", "shape { dims: [2, 3] }", "length must be a multiple of 2, not 3"),
        ("FLOAT6_E2M3FN", "shape { dims: [2, 6] }", "length must be a multiple of 4, not 6"),
        ("INT4", "shape {}", "cannot be a scalar"),
        ("INT4", "shape { dims: [2, 2] dim_stride: [3, 1] }", "the others multiples of 2"),
        ("INT4", "value_i: [7, 8]", "8 does not fit int4, which holds -8 to 7"),
        ("UINT4", "value_i: [-1, 8]", "-1 does not fit uint4"),
        (
            "FLOAT4_E2M1FN",
            "value_f: [1, 5]",
            "5 has no code in float4_e2m1fn; the nearest are 4 and 6",
        ),
        ("FLOAT4_E2M1FN", "value_f: [1, nan]", "it has no NaN"),
        ("FLOAT4_E2M1FN", 'value_h: ["1", "21"]', "0x21 does not fit float4_e2m1fn"),
        ("FLOAT6_E3M2FN", "shape { dims: [1, 4] } value_ui: [1, 2, 3, 64]", "0x40 does not fit"),
        ("FLOAT4_E2M1FN", "random_data { sprinkle { value: inf } }", "the nearest is 6"),
        ("FLOAT8_E4M3FNUZ", "value_f: [1, 448]", "448 has no code in float8_e4m3fnuz"),
    ],
)
def test_bad_input_names_its_cause(load, dtype, rest, words):
    shape = "" if "shape" in rest else "shape { dims: [1, 2] }"
    (case,) = load(f'op_name: "decoded" input {{ id: "q" dtype: DTYPE_{dtype} {shape} {rest} }}')
    with pytest.raises(opcase.CaseError, match=words):
        case.inputs()


@pytest.mark.parametrize("dtype", CODES + FNUZ)
@pytest.mark.parametrize("n", [8, 2000])
def test_a_saved_case_has_the_same_bytes(tmp_path, dtype, n):
    case = opcase.make_case("decoded", Q=dtype, n=n)
    case.save(tmp_path / "saved.prototxt")
    (again,) = opcase.load(tmp_path / "saved.prototxt")
    assert again.inputs()["q"].tobytes() == case.inputs()["q"].tobytes()
    files = [file.read_bytes() for file in tmp_path.glob("*.bin")]
    assert files == ([] if n == 8 else [case.inputs()["q"].tobytes()])


def test_data_files_hold_bytes_or_values(load, write, tmp_path):
    stored = np.array([[0x21, 0xF7], [0x80, 0x3C]], np.uint8)
    values = by_hand(stored, "float4_e2m1fn")
    np.save(tmp_path / "bytes.npy", stored)
    np.save(tmp_path / "values.npy", values.astype(np.float32))
    header = json.dumps({"q": {"dtype": "F4", "shape": [2, 4], "data_offsets": [0, 4]}}).encode()
    write("codes.safetensors", len(header).to_bytes(8, "little") + header + stored.tobytes())
    for file in ("bytes.npy", "values.npy", "codes.safetensors"):
        tensor = f'id: "q" dtype: DTYPE_FLOAT4_E2M1FN path: "{file}"'
        (case,) = load(f'op_name: "decoded" input {{ {tensor} }}')
        assert np.array_equal(case.inputs()["q"], stored), file


def test_a_call_with_packed_bytes_is_captured_and_built(tmp_path):
    stored = np.arange(24, dtype=np.uint8).reshape(3, 8)[:, :6]
    with opcase.capture(tmp_path, data=True):
        opcase.captured("weighted_nibbles")(lambda q: None)(stored)
    built = opcase.make_case("decoded", q=stored, Q="int4")
    for case in (*opcase.load(tmp_path), built):
        assert case.spec["q"] == opcase.TensorSpec((3, 12), "int4", strides=(16, 1))
        assert np.array_equal(case.inputs()["q"], stored)


@pytest.mark.extras
def test_torch_gets_bytes_and_jax_its_own_types():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")

    def in_torch(x, *, spec):
        stored = torch.from_numpy(encode(x.numpy(), spec=spec))
        return stored.view(getattr(torch, "float4_e2m1fn_x2", torch.uint8))

    def from_torch(q, *, spec):
        return torch.from_numpy(decode(q.numpy(), spec=spec))

    for op, dtype, kernel, framework in (
        ("encoded", "float4_e2m1fn", in_torch, "torch"),
        ("decoded", "float6_e2m3fn", from_torch, "torch"),
        ("decoded", "float8_e4m3fnuz", lambda q: q.float(), "torch"),
        ("decoded", "int4", lambda q: q.astype(jnp.float32), "jax"),
        ("encoded", "int4", lambda x: jnp.rint(3 + 3 * x).astype(jnp.int4), "jax"),
    ):
        verdict = opcase.make_case(op, Q=dtype).run(kernel, framework=framework)
        assert verdict, verdict.message


@pytest.mark.slow
def test_a_c_kernel_is_shrunk_and_dumped(cli, write, tmp_path):
    plugin = """
        import opcase

        @opcase.op(inputs={"q": "int4[rows, n]"}, outputs={"y": "int32[rows, n]"})
        def widen(q):
            return q
    """
    source = """
        #include "opcase.h"
        static OpcaseStatus widen(OpcaseCall *call, int is_signed) {
          const OpcaseTensor *q = call->inputs[0], *y = call->outputs[0];
          if (!opcase_has_dtype(q, OPCASE_INT, 4)) return OPCASE_ERROR;
          for (int64_t row = 0; row < q->shape[0]; row++)
            for (int64_t i = 0; i < q->shape[1]; i++) {
              int64_t at = row * q->strides[0] + i;
              int code = ((uint8_t *)q->data)[at >> 1] >> 4 * (at & 1) & 15;
              ((int32_t *)y->data)[row * y->strides[0] + i * y->strides[1]] =
                  is_signed && code > 7 ? code - 16 : code;
            }
          return OPCASE_OK;
        }
        static OpcaseStatus right(OpcaseCall *call) { return widen(call, 1); }
        static OpcaseStatus wrong(OpcaseCall *call) { return widen(call, 0); }
        OPCASE_LIBRARY({"widen", "right", right, NULL, OPCASE_STRIDES}, {"widen", "wrong", wrong})
    """
    flags = ["--plugin", write("widen.py", plugin), "--library", write("widen.c", source)]
    case = write("a.prototxt", 'op_name: "widen" input { id: "q" shape { dims: [2, 4] } }')
    cli("shrink", case, *flags, "--backend=wrong", "-o", "small.prototxt")
    run = cli("run", case, "small.prototxt", *flags, "--dump=dumps", "--in-process")
    assert len(run.passed) == len(run.failed) == 2
    (dumped,) = tmp_path.glob("dumps/*small*/input_q.npy")
    assert np.load(dumped).shape == (1, 2) and np.load(dumped).min() < 0


def test_bfloat16s_limits_are_those_of_ml_dtypes():
    info = ml_dtypes.finfo(ml_dtypes.bfloat16)
    limits = float(info.eps) / 2, float(info.smallest_subnormal), float(info.max)
    assert float_limits("bfloat16") == limits
