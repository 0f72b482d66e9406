"""A failure of `assert_agrees` points at the fault, and gives no advice that would hide it."""

import subprocess
import sys

import pytest

import opcase

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.extras


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def objection(*arguments, **keywords):
    with pytest.raises(AssertionError) as raised:
        opcase.assert_agrees(*arguments, **keywords)
    return str(raised.value)


def test_a_slightly_wrong_formula_is_told_from_lost_precision():
    def capped(x, w, cap=30):
        return cap * ((x @ w) / cap).tanh()

    inputs = torch.randn(32, 64), torch.randn(64, 48) / 8
    said = objection(lambda x, w: capped(x, w, cap=40), capped, *inputs)
    assert "come back on other data" in said and "wrong constant or formula" in said
    said = objection(lambda x, w: capped(x.half().float(), w), capped, *inputs)
    assert "float16 accuracy; if that is meant" in said and "come back" not in said


def test_clobbers_is_not_offered_for_an_update_that_is_wrong():
    def step(p, g, decay=0.9):
        p.mul_(decay).sub_(g)

    inputs = torch.randn(2, 64).clone()
    assert "clobbers" not in objection(lambda p, g: step(p, g, decay=1), step, *inputs)
    assert 'clobbers=["p"]' in objection(lambda p, g: None, step, *inputs)


class Rotation(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(8))
        self.register_buffer("frequencies", base ** -(torch.arange(8) / 8), persistent=False)

    def forward(self, x):
        return self.gain * x * (torch.arange(len(x))[:, None] * self.frequencies).cos()


def test_a_table_that_no_state_dict_holds_is_the_candidates_own_fault():
    candidate, reference, x = Rotation(500.0), Rotation(100.0), torch.randn(12, 8)
    with pytest.raises(opcase.UsageError, match="gain has other values"):
        opcase.assert_agrees(candidate, reference, x)
    candidate.load_state_dict(reference.state_dict())
    assert "the reference's frequencies" in objection(candidate, reference, x)


def test_a_tie_whose_gradient_the_reference_splits_is_named():
    a, b = torch.randn(2, 16, 32).clone()
    b[3, 5] = a[3, 5]
    said = objection(lambda a, b: torch.where(a > b, a, b), torch.maximum, a, b, grad=True)
    assert "exactly where the reference jumps" in said


def test_a_reference_that_only_checks_its_dtype_is_told_so():
    def reference(x):
        assert x.dtype != torch.float64, f"{x.dtype} is not supported"
        return x * 2

    with pytest.raises(opcase.UsageError, match="let that check take float64"):
        opcase.assert_agrees(reference, reference, torch.randn(8))


def test_the_stack_of_a_crash_names_the_rerun_and_its_keyword(tmp_path):
    (tmp_path / "test_crash.py").write_text(
        "import ctypes, numpy as np, opcase\n"
        "def kernel(x):\n"
        "    return ctypes.string_at(0) if x.ctypes.data % 16 else x + 1\n"
        "def test_kernel():\n"
        "    opcase.assert_agrees(kernel, lambda x: x + 1, np.linspace(-1, 1, 64))\n"
    )
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode < 0
    assert "the call on the rerun with misaligned buffers" in run.stderr
    assert "declare its alignment" in run.stderr
