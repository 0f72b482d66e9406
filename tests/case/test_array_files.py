"""Data files that describe their own arrays, and those that are only named."""

import pickle
import random
import zipfile

import ml_dtypes
import numpy as np
import pytest

import opcase

X = np.arange(6, dtype=np.float16).reshape(2, 3)


def case_of(write, fields):
    (case,) = opcase.load(write("a.prototxt", f'op_name: "softmax" input {{ id: "x" {fields} }}'))
    return case


def save(path, **arrays):
    if path.suffix == ".safetensors":
        pytest.importorskip("safetensors.numpy").save_file(arrays, path)
    elif path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        np.save(path, arrays["x"])


@pytest.mark.parametrize("name", ["d.npy", "d.npz", "d.safetensors"])
def test_a_file_supplies_its_shape_and_dtype(write, tmp_path, name):
    save(tmp_path / name, x=X, other=-X)
    case = case_of(write, f'path: "{name}"')
    np.testing.assert_array_equal(case.inputs()["x"], X)
    assert case.inputs()["x"].dtype == np.float16
    assert case.run()


@pytest.mark.parametrize("name", ["d.npz", "d.safetensors"])
def test_a_key_chooses_the_array(write, tmp_path, name):
    save(tmp_path / name, first=X, second=-X)
    assert case_of(write, f'path: "{name}" key: "second"').inputs()["x"][0, 1] == -1
    with pytest.raises(opcase.CaseError, match=r"no array 'secnod'.*second"):
        case_of(write, f'path: "{name}" key: "secnod"').inputs()
    with pytest.raises(opcase.CaseError, match="no `key`"):
        case_of(write, f'path: "{name}"').inputs()


def test_fortran_order_and_the_other_byte_order_give_the_same_values(write, tmp_path):
    save(tmp_path / "d.npz", x=np.asfortranarray(X.astype(">f4")))
    np.testing.assert_array_equal(case_of(write, 'path: "d.npz"').inputs()["x"], X)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("name", "words"),
    [("d.pt", "PyTorch"), ("d.pkl", "pickle"), ("d.npz", "Python objects"), ("d.npy", "objects")],
)
def test_nothing_is_unpickled(write, tmp_path, name, words):
    trap, path = Trap(tmp_path / "sprung"), tmp_path / name
    if name == "d.pt":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("d/data.pkl", pickle.dumps(trap))
    elif name == "d.pkl":
        path.write_bytes(pickle.dumps(trap))
    else:
        save(path, x=np.array([trap]))
    with pytest.raises(opcase.CaseError, match=words):
        case_of(write, f'path: "{name}"').inputs()
    assert not trap.path.exists()


@pytest.mark.parametrize("name", ["d.npy", "d.npz", "d.safetensors"])
def test_a_damaged_file_is_read_or_refused(write, tmp_path, name):
    save(tmp_path / name, x=X)
    whole, generator, refused = (tmp_path / name).read_bytes(), random.Random(0), 0
    for _ in range(60):
        at = generator.randrange(len(whole))
        rest = generator.choice([b"", generator.randbytes(1) + whole[at + 1 :]])
        write(name, whole[:at] + rest)
        try:
            case_of(write, f'path: "{name}"').inputs()
        except opcase.CaseError:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_float8_e5m2_is_read_as_numpy_saves_it(load, tmp_path, suffix):
    values = np.arange(6).reshape(2, 3).T.astype(ml_dtypes.float8_e5m2)
    (np.save if suffix == "npy" else np.savez)(tmp_path / f"x.{suffix}", values)
    (case,) = load(f'op_name: "abs" input {{ id: "x" path: "x.{suffix}" }}')
    read = case.inputs()["x"]
    assert read.dtype == values.dtype and read.tolist() == values.tolist()


def test_zstandard_with_a_long_window_is_read(load, write):
    import zstandard

    values = np.arange(8, dtype=np.float32)
    long = zstandard.ZstdCompressionParameters(window_log=30, enable_ldm=True)
    packer = zstandard.ZstdCompressor(compression_params=long).compressobj()
    write("x.zst", packer.compress(values.tobytes()) + packer.flush())
    (case,) = load('op_name: "abs" input { id: "x" shape { dims: 8 } path: "x.zst" }')
    assert case.inputs()["x"].tolist() == values.tolist()
