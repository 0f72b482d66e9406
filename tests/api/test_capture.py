import numpy as np
import pytest

import opcase
import toy  # noqa: F401
from hardware import needs_gpu


@opcase.captured("affine")
def affine(x, bias=None, *, scale=2.0):
    return x * scale + (0 if bias is None else bias)


@opcase.captured("accumulate")
def accumulate(total, x):
    total += x
    return total


def test_calls_are_folded_and_keep_their_strides_dtypes_and_parameters(tmp_path):
    x = np.ones((6, 4), np.float16)
    affine(x[:1])
    for _ in range(2):
        with opcase.capture(tmp_path):
            affine(x[::2].T, scale=0.1)
            affine(x[::2].T, scale=0.1)
            affine(x, x[0])
    plain, strided = sorted(opcase.load(tmp_path), key=lambda case: -case.params["scale"])
    assert strided.spec["x"] == opcase.TensorSpec((4, 3), "float16", strides=(1, 8))
    assert strided.params == {"scale": 0.1} and "call_count: 4" in strided.file.read_text()
    assert plain.spec["bias"].shape == (4,) and "call_count: 2" in plain.file.read_text()
    assert plain.run("toy") and strided.run("toy")


def test_data_is_bit_exact_from_before_the_call_and_aliasing_is_kept(tmp_path):
    total = opcase.Rng(1).normal(0, 1, 5000).astype(np.float32)
    before = total.copy()
    with opcase.capture(tmp_path, data=True):
        assert accumulate(total, total) is total
    (case,) = opcase.load(tmp_path)
    assert case.inputs()["x"].tobytes() == before.tobytes()
    assert 'same_as: "total"' in case.file.read_text() and len(list(tmp_path.rglob("*.bin"))) == 1


def test_the_size_cap_holds(tmp_path):
    with opcase.capture(tmp_path, data=True, max_bytes=3000):
        for rows in range(1, 50):
            affine(np.ones((rows, 1000), np.float32))
    sizes = [file.stat().st_size for file in tmp_path.rglob("*.*")]
    assert len(sizes) > 3 and sum(sizes) <= 3000


def test_capture_never_breaks_the_program(write, caplog):
    with opcase.capture(write("a_file", "") / "below"):
        assert affine(3) == 6
        assert affine(np.ones((1, 1), np.float32)) == 2
        with pytest.raises(TypeError, match="unexpected keyword"):
            affine(1, nonsense=2)
    assert "cannot write" in caplog.text


@pytest.mark.extras
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_an_unmodified_cnn_is_captured_and_replays(cli, tmp_path, monkeypatch, device):
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, stride=2, groups=4, bias=False),
        nn.Flatten(),
        nn.Linear(72, 5),
        nn.Softmax(-1),
    ).to(device)
    x = torch.randn(2, 3, 8, 8, device=device)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def step():
        model.zero_grad()
        y = model(x)
        y[:, 0].sum().backward()
        return y, model[0].weight.grad.clone()

    usual = step()
    with opcase.capture(tmp_path / "cases", data=True):
        assert all(map(torch.equal, usual, step()))
    with torch.inference_mode(), opcase.capture(tmp_path / "cases"):
        assert torch.equal(usual[0], model(x))
    run = cli("run", "--backend=numpy", "--backend=torch", f"--device={device}")
    assert run.failures == {} and not run.skipped
    ops = [name.partition(".")[0] for name in run.passed]
    assert ops.count("convolution_forward") == 8
    assert {"convolution_backward_data", "convolution_backward_filter", "matmul", "softmax"} <= {
        *ops
    }


def test_methods_byte_order_and_data_that_does_not_fit(tmp_path):
    class Model:
        @opcase.captured("sqrt")
        def forward(self, x):
            return np.sqrt(x)

    with opcase.capture(tmp_path, data=True, max_bytes=20_000):
        Model().forward(np.array([1, 4], ">f4"))
        Model().forward(opcase.Rng(1).uniform(0, 1, 4000).astype(np.float32))
    small, large = sorted(opcase.load(tmp_path), key=lambda case: case.spec["x"].size)
    assert small.inputs()["x"].tolist() == [1, 4] and "value_f" not in large.file.read_text()


@pytest.mark.extras
def test_torch_calls_keep_their_aliasing_and_count_once(tmp_path):
    import torch

    with opcase.capture(tmp_path):
        torch.ones(3).div_(torch.ones(3))
        opcase.captured("sqrt")(lambda x: torch.sqrt(x))(torch.ones(3))
        with torch.inference_mode():
            torch.nn.Conv2d(3, 4, 3, padding="same")(torch.ones(1, 3, 5, 5))
    convolution, div, sqrt = opcase.load(tmp_path)
    assert 'same_as: "x"' in div.file.read_text() and "call_count: 1" in sqrt.file.read_text()
    assert convolution.spec["y"].shape == (1, 4, 5, 5)


@pytest.mark.extras
@pytest.mark.slow
def test_compiled_and_nested_programs_run_as_they_would(tmp_path):
    import torch

    graphs, layer, x = [], torch.nn.Linear(4, 4), torch.randn(5, 4)
    jagged = torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    with opcase.capture(tmp_path):
        assert torch.equal(torch.compile(layer, backend=backend, fullgraph=True)(x), layer(x))
        assert torch.equal(torch.cond(x.sum() < 1e9, torch.sin, torch.cos, (x,)), x.sin())
        with torch.inference_mode():
            assert torch.allclose(layer(jagged).values(), layer(x))
    assert len(graphs) == 1
