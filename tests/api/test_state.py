"""`assert_agrees` on calls that have state: in their arguments, their modules or their closures."""

import copy
import dataclasses
import functools
import re
import threading
from collections import OrderedDict, namedtuple

import numpy as np
import pytest

from opcase import assert_agrees, assert_close

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore:opcase")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def objection(*arguments, **keywords):
    with pytest.raises(AssertionError) as raised:
        assert_agrees(*arguments, **keywords)
    return f"{raised.value.cause}: {raised.value}"


def test_an_update_in_place_counts_even_if_it_is_returned_unless_it_is_scratch():
    x = torch.randn(4, 9)
    said = objection(lambda x: x + 1, lambda x: x.add_(1), x)
    assert said.startswith("values") and 'declare clobbers=["x"]' in said
    assert_agrees(lambda x: x + 1, lambda x: x.add_(1), x, clobbers=["x"])


class Cache:
    def __init__(self):
        self.keys, self.length, self.phase = [torch.randn(3, 4)], 3, "prefill"


def appending(count=1, phase="decode", grows=True):
    def step(k, cache):
        if grows:
            cache.keys.append(k.clone())
        cache.keys[0] = torch.cat([cache.keys[0], k])
        cache.length += count
        cache.phase = phase
        return k * 2

    return step


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (appending(count=2), "values: .*cache_length_after"),
        (appending(phase="prefill"), r"memory: .*cache\['phase'\]"),
        (appending(grows=False), r"shape: .*the reference sets cache\['keys'\]\[1\]"),
    ],
)
def test_all_that_the_reference_assigns_in_an_object_is_compared(wrong, words):
    cache, k = Cache(), torch.randn(1, 4)
    assert_agrees(appending(), appending(), k, cache)
    assert re.match(words, objection(wrong, appending(), k, cache), re.DOTALL)
    assert (len(cache.keys), len(cache.keys[0]), cache.length, cache.phase) == (1, 3, 3, "prefill")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    total: object


@pytest.mark.parametrize(
    ("wrap", "inside"),
    [
        (Frozen, lambda state: state.total),
        (namedtuple("State", "total"), lambda state: state.total),
        (lambda x: OrderedDict(deep=[(x,)]), lambda state: state["deep"][0][0]),
    ],
)
@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_a_tensor_in_any_container_is_an_input(wrap, inside, make):
    def adding(factor):
        return lambda state: inside(state).__iadd__(factor) * 0

    total = make(9)
    assert_agrees(adding(0.5), adding(0.5), wrap(total))
    assert objection(adding(0.25), adding(0.5), wrap(total)).startswith("values")
    assert (total == 1).all()


def test_the_candidate_may_add_to_a_state_and_not_replace_a_part():
    def reference(x, state):
        return x + state["bias"]

    def spoiling(key):
        return lambda x, state: (reference(x, state), state.update({key: x}))[0]

    inputs = torch.randn(9), {"bias": torch.randn(9)}
    assert_agrees(spoiling("scratch"), reference, *inputs)
    assert "leaves state['bias'] unlike" in objection(spoiling("bias"), reference, *inputs)


@pytest.mark.parametrize("wrong", [lambda x: (x,), lambda x: {"y": x}, lambda x: [[x]]])
def test_a_result_has_the_references_structure(wrong):
    assert objection(wrong, lambda x: x, torch.randn(9)).startswith("shape")
    assert_agrees(lambda x: [x, x.sum().item()], lambda x: (x, x.sum().item()), torch.randn(9))


def test_views_that_overlap_stay_so_and_interleaved_ones_stay_apart():
    def reference(whole, corner):
        whole.mul_(2)
        return corner + 0

    def reads_first(whole, corner):
        early = corner + 0
        whole.mul_(2)
        return early

    x = torch.randn(6, 8)
    assert_agrees(reference, reference, x.T, x[2:, 3:], grad=True)
    assert objection(reads_first, reference, x.T, x[2:, 3:]).startswith("values")
    assert_agrees(reads_first, reference, x[:, :4], x[:, 4:])


class Counter(nn.Module):
    def __init__(self, step=1):
        super().__init__()
        self.position, self.step = 0, [step]

    def forward(self, x):
        y = x + self.position
        self.position += self.step[0]
        return y


def test_a_module_whose_calls_move_it_on_starts_each_afresh():
    reference = Counter()
    assert_agrees(Counter(), reference, torch.randn(9))
    assert "position_after" in objection(Counter(2), reference, torch.randn(9))
    assert reference.position == 0


class Table(nn.Module):
    """Keeps a table that it grows on demand."""

    def __init__(self, spare):
        super().__init__()
        self.register_buffer("table", torch.zeros(0), persistent=False)
        self.length, self.spare, self.seen = 0, spare, {}

    def forward(self, x):
        if len(x) > self.length:
            self.length = len(x) + self.spare
            self.table = torch.arange(self.length).to(x.dtype)
        self.seen[len(x)] = True
        return x * self.table[: len(x)]


def test_a_cache_is_no_state_and_is_gone_afterwards():
    candidate = Table(spare=7)
    assert_agrees(candidate, Table(spare=0), torch.randn(9), grad=True)
    assert (candidate.length, len(candidate.table), candidate.seen) == (0, 0, {})


def test_a_stale_cache_shows_through_a_lambda_too():
    class Stale(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = {}

        def forward(self, x):
            return x / self.norms.setdefault(x.shape, x.norm(dim=1, keepdim=True))

    module = Stale()
    said = objection(lambda x: module(x), lambda x: F.normalize(x), torch.randn(4, 9))
    assert "with other data" in said and not module.norms


def test_modules_inside_lambdas_have_their_state_compared_and_kept():
    reference, candidate = nn.BatchNorm1d(5), nn.BatchNorm1d(5, momentum=0.2)
    said = objection(lambda x: candidate(x), lambda x: reference(x), torch.randn(8, 5))
    assert "running_mean" in said
    assert not (reference.num_batches_tracked or candidate.num_batches_tracked)


def test_a_weight_keeps_its_layout_on_reruns():
    class Flat(nn.Linear):
        def forward(self, x):
            assert self.weight.is_contiguous() and self.weight.data_ptr() % 16 == 0
            return x @ self.weight.as_strided((5, 6), (6, 1)).T + self.bias

    reference, candidate = nn.Linear(6, 5), Flat(6, 5)
    candidate.load_state_dict(reference.state_dict())
    assert_agrees(candidate, reference, torch.randn(4, 6), grad=True)


class Packed(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.both = nn.Parameter(torch.cat([first.weight, second.weight]).detach())

    def forward(self, x):
        gate, up = (x @ self.both.T).chunk(2, -1)
        return F.silu(gate) * up


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(16, 8, bias=False), nn.Linear(16, 8, bias=False)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_packed_weights_are_judged(dtype):
    reference, x = Gated().to(dtype), torch.randn(12, 16, dtype=dtype)
    with pytest.warns(UserWarning, match="the gradients of both are not checked"):
        assert_agrees(Packed(reference.gate, reference.up), reference, x, grad=True)
    assert objection(Packed(reference.up, reference.gate), reference, x).startswith("values")


def scaling(dx=1.0, dweight=1.0):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            return dx and dx * dy * weight, dweight and dweight * (dy * x).sum(0)

    return lambda x, weight: Scale.apply(x, weight)


@pytest.mark.parametrize(
    "bind",
    [
        lambda function, weight: functools.partial(function, weight=weight),
        lambda function, weight: functools.partial(lambda w, x: function(x, w), weight),
        lambda function, weight: lambda x: function(x, weight),
        lambda function, weight: lambda x, all_weights=(weight,): function(x, *all_weights),
    ],
    ids=["keyword", "position", "closure", "default"],
)
def test_the_gradient_of_a_weight_that_a_callable_holds(bind):
    weight, x = nn.Parameter(torch.randn(10)), torch.randn(6, 10)
    reference = bind(lambda x, weight: x * weight, weight)
    assert_agrees(bind(scaling(), weight), reference, x, grad=True)
    assert "10 of 10" in objection(bind(scaling(dweight=2), weight), reference, x, grad=True)
    assert weight.grad is None and torch.equal(reference(x), x * weight)


def test_a_gradient_is_checked_if_it_is_given_and_owed_only_if_it_is_marked():
    x, weight = torch.randn(6, 10, requires_grad=True), torch.randn(10)
    assert_agrees(scaling(dweight=None), torch.mul, x, weight, grad=True)
    assert "dweight" in objection(scaling(dweight=2), torch.mul, x, weight, grad=True)
    assert "dx" in objection(scaling(dx=None), torch.mul, x, weight, grad=True)


def test_an_argument_that_can_have_no_gradient_is_left_out():
    def norm(x, mean, variance):
        return F.batch_norm(x, mean, variance)

    x = torch.randn(6, 4, requires_grad=True)
    assert_agrees(norm, norm, x, torch.randn(4), torch.rand(4) + 1, grad=True)


@pytest.mark.parametrize("calls", range(1, 5))
def test_a_candidate_that_stops_working_fails_whichever_call_it_is(calls):
    left = [None] * calls
    said = objection(lambda x: left.pop() or x.tanh(), torch.tanh, torch.randn(6, 10))
    assert said.startswith("exception")


def test_other_data_keeps_unit_rows_probabilities_and_a_saved_statistic():
    a, b = F.normalize(torch.randn(2, 6, 10), dim=-1)
    assert_agrees(lambda a, b: (a * b).sum(-1), F.cosine_similarity, a, b)
    p = torch.rand(6, 10).softmax(-1)
    assert_agrees(lambda p: p.cumsum(-1), lambda p: p.cumsum(-1) / p.sum(-1, keepdim=True), p)
    x = torch.randn(6, 10)
    lse = x.logsumexp(-1, keepdim=True)
    assert_agrees(lambda x, lse: (x - lse).exp(), lambda x, lse: x.softmax(-1), x, lse)


def test_a_kernel_that_is_wrong_on_other_data_fails_unless_it_declares_that():
    x = torch.randn(6, 10)
    peak = float(x.abs().max())
    said = objection(lambda x: x / peak, lambda x: x / x.abs().max(), x)
    assert 'unsupported=["fresh-data"]' in said
    assert_agrees(lambda x: x / peak, lambda x: x / x.abs().max(), x, unsupported=["fresh-data"])


def test_threads_may_share_a_module():
    module, x, errors = nn.Linear(6, 5), torch.randn(4, 6), []
    before, weight = copy.deepcopy(module.state_dict()), module.weight

    def check():
        try:
            assert_agrees(copy.deepcopy(before_copy), module, x, grad=True)
        except Exception as error:
            errors.append(error)

    before_copy = copy.deepcopy(module)
    threads = [threading.Thread(target=check) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert not errors and module.weight is weight and torch.get_default_dtype() == torch.float32
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_the_references_runs_do_not_grow_with_the_number_of_weights():
    def runs(count):
        weights, seen = [nn.Parameter(torch.randn(8)) for _ in range(count)], []

        def reference(x):
            seen.append(None)
            return torch.stack([x * weight for weight in weights])

        objection(lambda x: torch.stack([x * w * 1.01 for w in weights]), reference, torch.randn(8))
        return len(seen)

    assert runs(128) < 1.5 * runs(16)


def overlapping():
    buffer = np.arange(20, dtype=np.float32) / 3

    def reference(target, source):
        target[:] = source.copy()

    def from_the_front(target, source):
        for at in range(len(source)):
            target[at] = source[at]

    return from_the_front, reference, buffer[1:], buffer[:-1]


def folded_wrongly():
    reference = Gated()
    return Packed(reference.up, reference.gate), reference, torch.randn(3, 16)


SAVED = {
    "overlap": overlapping,
    "object": lambda: (appending(count=2), appending(), torch.randn(1, 4), Cache()),
    "structure": lambda: (lambda x: (x,), lambda x: x, torch.randn(9)),
    "buffers": lambda: (nn.BatchNorm1d(5, momentum=0.2), nn.BatchNorm1d(5), torch.randn(8, 5)),
    "weights": folded_wrongly,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_call_fails_as_the_call_did(cli, tmp_path, name):
    said = objection(*SAVED[name](), save=tmp_path / "call.prototxt")
    run = cli("run", "call.prototxt", "--plugin=call_plugin.py", "--in-process")
    assert said.splitlines()[1] in run.failures["call.call/candidate"], run.out


def test_a_taken_name_gets_a_number_and_the_same_call_does_not(tmp_path):
    def saved(x):
        return objection(torch.cos, torch.sin, x, save=tmp_path / "a.prototxt").splitlines()[-1]

    x = torch.randn(9)
    assert "a.prototxt;" in saved(x) and "a.prototxt;" in saved(x)
    assert "a_2.prototxt;" in saved(x + 1)


def test_what_only_describes_a_returned_cache_is_not_compared():
    @dataclasses.dataclass
    class Returned:
        keys: torch.Tensor
        dtype: torch.dtype
        device: torch.device
        kind: str = "full"

    def layer(x, shift=1):
        return {"hidden": x * 2, "cache": Returned(x + shift, x.dtype, x.device)}

    x = torch.randn(4, 8)
    assert_agrees(layer, layer, x)
    assert_close(layer(x), layer, x)
    assert "keys: 32 of 32" in objection(functools.partial(layer, shift=2), layer, x)


def test_weights_get_no_reruns_of_their_own():
    def calls_of(layers):
        reference = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))
        candidate, calls = copy.deepcopy(reference), []
        candidate.register_forward_hook(lambda *_: calls.append(1))
        assert_agrees(candidate, reference, torch.randn(4, 8), unsupported=["fresh-data"])
        return len(calls)

    assert calls_of(1) == calls_of(6)
