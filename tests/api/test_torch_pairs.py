"""`assert_agrees` on PyTorch's functions and modules."""

import copy
import runpy
from pathlib import Path

import pytest

from opcase import UsageError, assert_agrees

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore:opcase")]
BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/agreement.py"))
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "dtype", "grad"),
    [
        ("batch_norm", "float32", True),
        ("causal_attention", "float16", True),
        ("cross_entropy", "bfloat16", False),
        ("embedding_mean", "bfloat16", True),
        ("hinge_loss", "bfloat16", False),
        ("mse_loss", "float16", True),
        ("residual_block", "bfloat16", True),
        ("rms_norm", "bfloat16", True),
    ],
)
def test_a_module_agrees_with_its_like_and_not_with_a_spoilt_one(name, dtype, grad):
    model, inputs, candidates = BENCHMARK["example"](name, dtype)
    found = {kind: BENCHMARK["objection"](c, model, inputs, grad) for kind, c in candidates.items()}
    assert tuple(kind for kind in found if found[kind]) == BENCHMARK["WRONG"], found


def norm(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def test_a_reference_runs_in_float64_although_it_casts():
    x = torch.randn(4, 64, dtype=torch.float64)
    assert_agrees(lambda x: F.rms_norm(x, [64], eps=1e-6), norm, x)
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_agrees(norm, norm, x)


def square(slope):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, dy):
            return slope(*ctx.saved_tensors, dy)

    return Square


@each_dtype
@pytest.mark.parametrize("wrong", [lambda x, dy: 2 * x, lambda x, dy: 2.04 * x * dy])
def test_a_wrong_gradient_is_found_only_with_grad(dtype, wrong):
    x = torch.randn(5, 40, dtype=dtype)
    assert_agrees(square(lambda x, dy: 2 * x * dy).apply, torch.square, x, grad=True)
    assert_agrees(square(wrong), torch.square, x)
    with pytest.raises(AssertionError, match="dx: "):
        assert_agrees(square(wrong), torch.square, x, grad=True)


def test_a_backward_that_reuses_dy_must_say_so():
    kernel, x = square(lambda x, dy: dy.mul_(2 * x)), torch.randn(5, 40)
    with pytest.raises(AssertionError, match=r'clobbers=\["dy"\]'):
        assert_agrees(kernel, torch.square, x, grad=True)
    assert_agrees(kernel, torch.square, x, grad=True, clobbers=["dy"])


def test_another_gradient_at_a_kink_is_named():
    with pytest.raises(AssertionError, match="exactly where the reference jumps"):
        x = torch.linspace(-2, 2, 9)
        assert_agrees(
            lambda x: torch.where(x >= 1, x, 1), lambda x: (x - 1).relu() + 1, x, grad=True
        )


def test_a_candidate_without_gradients_fails_with_grad():
    with pytest.raises(AssertionError, match="no backward pass"):
        assert_agrees(lambda x: x.detach().exp(), torch.exp, torch.randn(9), grad=True)


def test_a_wrong_gradient_of_a_weight_is_found():
    class Frozen(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias.detach())

    reference, candidate = nn.Linear(6, 5), Frozen(6, 5)
    candidate.load_state_dict(reference.state_dict())
    with pytest.raises(AssertionError, match="dbias: 5 of 5"):
        assert_agrees(candidate, reference, torch.randn(4, 6), grad=True)


def test_tensors_modules_and_random_state_are_left_as_they_were():
    reference = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 5), nn.BatchNorm1d(5))
    candidate, x = copy.deepcopy(reference), torch.randn(8, 6, requires_grad=True)
    before = copy.deepcopy(reference.state_dict()), x.detach().clone(), torch.get_rng_state()
    assert_agrees(candidate, reference, x, grad=True)
    for module in (reference, candidate):
        torch.testing.assert_close(module.state_dict(), before[0], rtol=0, atol=0)
        assert module.training and all(p.grad is None for p in module.parameters())
    assert torch.equal(x, before[1]) and x.grad is None and x._version == 0
    assert torch.equal(torch.get_rng_state(), before[2])
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_checked_whatever_mode_the_caller_is_in(mode):
    with mode():
        x = torch.randn(5, 40)
        assert_agrees(square(lambda x, dy: 2 * x * dy), torch.square, x, grad=True)
        with pytest.raises(AssertionError, match="dx: "):
            assert_agrees(square(lambda x, dy: x * dy), torch.square, x, grad=True)


@each_dtype
def test_a_module_may_stand_beside_a_function(dtype):
    module, x = nn.Linear(16, 5).to(dtype), torch.randn(4, 16, dtype=dtype)
    assert_agrees(lambda x: x @ module.weight.T + module.bias, module, x, grad=True)
    assert_agrees(module, lambda x: x @ module.weight.T + module.bias, x, grad=True)


def test_weights_under_other_names_are_matched_by_value():
    reference = nn.Linear(6, 5)
    assert_agrees(nn.Sequential(copy.deepcopy(reference)), reference, torch.randn(4, 6), grad=True)


def test_weights_that_were_not_copied_are_misuse_and_other_forms_are_judged():
    reference, x = nn.Linear(6, 5), torch.randn(4, 6)
    with pytest.raises(UsageError, match="weight has other values"):
        assert_agrees(nn.Linear(6, 5), reference, x)
    with pytest.raises(
        AssertionError, match="has nothing with the values of the reference's weight"
    ):
        assert_agrees(nn.Sequential(nn.Linear(6, 5)), reference, x)


def test_an_unwritten_element_fails_although_zero_is_right():
    def relu(x):
        y = torch.empty_like(x)
        y[x > 0] = x[x > 0]
        return y

    with pytest.raises(AssertionError, match="never written"):
        assert_agrees(relu, torch.relu, torch.randn(40))


def test_dropout_is_named_unless_it_is_declared():
    dropout, x = nn.Dropout(0.3), torch.randn(8, 64)
    with pytest.raises(UsageError, match="the reference is random"):
        assert_agrees(dropout, dropout, x)
    assert_agrees(dropout, dropout, x, random=True, grad=True)
    with pytest.raises(AssertionError, match="not distributed"):
        assert_agrees(nn.Dropout(0.33), dropout, x, random=True)


@pytest.mark.parametrize("form", ["to_sparse", "to_sparse_csr", "to_mkldnn"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_or_mkldnn_output_is_compared_by_its_values(form):
    x = torch.randn(5, 8)
    assert_agrees(lambda x: getattr(x.relu(), form)(), torch.relu, x)
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_agrees(lambda x: getattr(x.abs(), form)(), torch.relu, x)


def test_an_index_may_follow_the_rounded_values():
    def best(x, w):
        return (x @ w).argmax(-1)

    inputs = torch.rand(300, 64).bfloat16(), torch.rand(64, 50).bfloat16()
    assert_agrees(best, best, *inputs)
    assert_agrees(lambda x, w: best(x.float(), w.float()), best, *inputs)
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_agrees(lambda x, w: best(x, w[:, :-8]), best, *inputs)


def test_a_failing_backward_can_be_saved_and_run(write, cli, tmp_path):
    source = """
        import torch

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = torch.nn.Parameter(torch.linspace(1, 2, 9))

            def forward(self, x):
                return x * self.gain

        class ModelNew(Model):
            def forward(self, x):
                return x * self.gain.detach()
        """
    write("gains.py", source)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        patch.chdir(tmp_path)
        import gains

        with pytest.raises(AssertionError, match="saved cases/gain"):
            pair = gains.ModelNew(), gains.Model()
            assert_agrees(*pair, torch.randn(4, 9), grad=True, save="cases/gain.prototxt")
    run = cli("run", "cases/gain.prototxt", "--plugin=cases/gain_plugin.py")
    assert "dgain: 9 of 9" in run.failures["gain_backward.gain/candidate"], run.out


def test_the_plugin_of_a_forward_failure_has_the_gradients_too(cli, tmp_path):
    with pytest.raises(AssertionError, match="y: "):
        assert_agrees(
            torch.cos, torch.sin, torch.randn(4, 9), grad=True, save=tmp_path / "a.prototxt"
        )
    run = cli("run", "a.prototxt", "--plugin=a_plugin.py")
    assert run.failed == ["a.a/candidate", "a_backward.a/candidate"], run.out


def test_a_failure_names_the_function_and_says_that_autograd_strides_dy():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, dy):
            return 2 * dy.as_strided(dy.shape, (dy.shape[1], 1))

    with pytest.raises(AssertionError, match=r"^Double\.apply does not") as raised:
        assert_agrees(Double.apply, lambda x: 2 * x, torch.randn(4, 9), grad=True)
    assert "autograd gives a strided dy" in str(raised.value)

    def sin(x):
        return x

    with pytest.raises(AssertionError, match=r"^sin does not agree with the reference"):
        assert_agrees(sin, torch.sin, torch.randn(4, 9))
