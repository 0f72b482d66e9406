"""From an ordinary example, assert_agrees finds the input that breaks a kernel, and no other."""

import math

import numpy as np
import pytest

import opcase

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn
pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore:opcase")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def told_apart(reference, right, wrong, inputs, words, kind, **keywords):
    """The failure names the variation and its keyword, and that keyword lets the fault through."""
    opcase.assert_agrees(right, reference, *inputs, **keywords)
    with pytest.raises(AssertionError) as caught:
        opcase.assert_agrees(wrong, reference, *inputs, **keywords)
    said = str(caught.value)
    assert "the example itself was right" in said and words in said, said
    assert f'unsupported=["{kind}"]' in said, said
    opcase.assert_agrees(wrong, reference, *inputs, unsupported=[kind], **keywords)


def test_signs():
    told_apart(torch.abs, torch.absolute, torch.clone, [torch.rand(9, 7)], "both signs", "signs")


def test_a_row_without_a_positive_value():
    def from_zero(x):
        return x.amax(1).clamp(min=0)

    inputs = [torch.randn(9, 40)]
    told_apart(
        lambda x: x.amax(1), lambda x: x.max(1)[0], from_zero, inputs, "no positive", "signs"
    )


def test_large_values():
    def unshifted(x):
        return x.exp() / x.exp().sum(-1, keepdim=True)

    softmax = nn.Softmax(-1)
    told_apart(softmax, softmax, unshifted, [torch.randn(9, 40)], "times", "large-values")


def test_small_values():
    def norm(eps):
        return lambda x: x * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt().to(x.dtype)

    inputs = [torch.randn(9, 64).bfloat16()]
    told_apart(norm(1e-6), norm(1e-6), norm(0), inputs, "of the size", "small-values")


def test_close_rows():
    def direct(a, b):
        return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")

    def by_product(a, b):
        return torch.cdist(a, b, compute_mode="use_mm_for_euclid_dist")

    inputs = torch.randn(9, 24), torch.randn(11, 24)
    told_apart(direct, direct, by_product, inputs, "nearly equal rows in a and b", "close-rows")


def test_a_row_of_zeros():
    def guarded(x):
        return x / x.abs().amax(1, keepdim=True).clamp(min=1e-30)

    def unguarded(x):
        return x / x.abs().amax(1, keepdim=True)

    told_apart(guarded, guarded, unguarded, [torch.randn(9, 40)], "only zeros", "small-values")


def test_no_row_of_zeros_for_a_gradient_which_may_have_a_kink_there():
    opcase.assert_agrees(
        lambda x: x.maximum(-x) + x.clamp(min=0),
        lambda x: x.abs() + x.relu(),
        torch.randn(9, 7),
        grad=True,
    )


def test_small_scales_of_integer_codes():
    def scaled(codes, rows, columns):
        return codes * rows.float()[:, None] * columns.float()

    def underflows(codes, rows, columns):
        return (codes * (rows[:, None] * columns).float()).to(torch.float32)

    scales = ((torch.rand(n) / 128 + 1 / 128).half() for n in (9, 40))
    inputs = torch.randint(-127, 128, (9, 40), dtype=torch.int8), *scales
    options = {"extra_rtol": 1e-3}
    told_apart(
        scaled, scaled, underflows, inputs, "rows and columns divided", "small-values", **options
    )


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32])
def test_zero_points_that_are_zero(dtype):
    def shifted(x, zero):
        return x - zero[:, None]

    inputs = torch.randn(9, 7), torch.zeros(9, dtype=dtype)
    told_apart(shifted, shifted, lambda x, zero: x.clone(), inputs, "than 0 in zero", "indices")


def test_counters_that_only_the_kernel_uses_stay_zero():
    inputs = torch.randn(9, 7), torch.zeros(9, dtype=torch.int32)
    opcase.assert_agrees(lambda x, locks: x + locks[:, None], lambda x, locks: x + 0, *inputs)


def experts(x, weights, ids):
    return torch.einsum("th,tho->to", x, weights[ids])


def test_an_expert_without_tokens():
    def renumbered(x, weights, ids):
        return experts(x, weights, ids.unique(return_inverse=True)[1])

    inputs = torch.randn(24, 5), torch.randn(4, 5, 7), torch.tensor([2, 0, 3, 1, 1] * 5)[:24]
    told_apart(experts, experts, renumbered, inputs, "every row of ids like its first", "indices")


@pytest.mark.parametrize("blocks", [[0, 0, 1, 2, 3, 3], [2, 0, 3, 1, 1, 2]])
def test_ids_in_whole_blocks_stay_so(blocks):
    def by_blocks(x, weights, ids):
        return experts(x, weights, ids[::4].repeat_interleave(4))

    ids = torch.tensor(blocks).repeat_interleave(4)
    opcase.assert_agrees(by_blocks, experts, torch.randn(24, 5), torch.randn(4, 5, 7), ids)


def test_the_last_index_of_a_table():
    def short(table, ids):
        return table[ids.clamp(max=len(table) - 2)]

    inputs = torch.randn(50, 5), torch.tensor([[4, 17, 9], [30, 2, 11]])
    told_apart(torch.Tensor.__getitem__, lambda t, i: t[i], short, inputs, "the ends of", "indices")


def test_the_edges_of_a_graph_stay_distinct_and_sorted():
    def dense(x, rows, columns):
        assert (rows.diff() >= 0).all()
        seen.append(len({*zip(rows.tolist(), columns.tolist(), strict=True)}))
        return reference(x, rows, columns)

    def reference(x, rows, columns):
        return torch.zeros_like(x).index_add(0, rows, x[columns])

    seen, (rows, columns) = [], (torch.rand(6, 6) < 0.7).nonzero().T
    opcase.assert_agrees(
        dense, reference, torch.randn(6, 5), rows, columns, unsupported=["lengths"]
    )
    assert set(seen) == {len(rows)}


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.uint8])
def test_a_mask_that_hides_nothing(dtype):
    inputs = torch.randn(4, 12), torch.ones(4, 12, dtype=dtype)
    told_apart(torch.mul, torch.mul, lambda *x: x[0].clone(), inputs, "inverted", "indices")


def test_short_rows_in_a_padding_mask_and_none_in_a_triangle():
    def mean(x, mask):
        return torch.where(mask, x, 0).sum(1) / mask.sum(1)

    def at_least_two(x, mask):
        return torch.where(mask, x, 0).sum(1) / mask.sum(1).clamp(min=2)

    inputs = torch.randn(3, 20), torch.arange(20) < torch.tensor([20, 9, 14])[:, None]
    told_apart(mean, mean, at_least_two, inputs, "rows of length 1, 2 in mask", "lengths")
    causal = torch.ones(12, 12, dtype=torch.bool).tril()
    ignores = lambda x, mask: mean(x, torch.ones_like(mask).tril())  # noqa: E731
    opcase.assert_agrees(ignores, mean, torch.randn(12, 12), causal)


def test_a_scale_of_one_that_is_ignored():
    inputs = torch.randn(9, 7), torch.ones(())
    words = "other values than 1 in x1"
    told_apart(torch.mul, torch.mul, lambda *x: x[0].clone(), inputs, words, "placeholders")


def test_zeros_that_a_kernel_adds_into_stay_zeros():
    def reference(x, total):
        total.copy_(x.sum(0))

    opcase.assert_agrees(
        lambda x, t: t.add_(x.sum(0)), reference, torch.randn(9, 7), torch.zeros(7)
    )


class Norm(nn.LayerNorm):
    def __init__(self, how):
        super().__init__(12)
        self.how = how

    def forward(self, x):
        if self.how == "folds" and not hasattr(self, "folded"):
            self.folded = torch.stack([self.weight, self.bias]).detach().clone()
        weight, bias = self.folded if self.how == "folds" else (self.weight, self.bias)
        return F.layer_norm(x, [12]) * weight + (0 if self.how == "no bias" else bias)


def test_weights_of_one_and_zero_unless_the_candidate_has_folded_them():
    inputs = [torch.randn(9, 12)]
    told_apart(nn.LayerNorm(12), Norm("folds"), Norm("no bias"), inputs, "0 in bias", "weights")


def test_a_gain_may_be_negative_and_a_buffer_not():
    class Scaled(nn.Module):
        def __init__(self, change=lambda x: x):
            super().__init__()
            self.gain, self.change = nn.Parameter(torch.ones(7)), change
            self.register_buffer("step", torch.ones(7))

        def forward(self, x):
            return x * self.change(self.gain) * self.step

    inputs = [torch.randn(9, 7)]
    told_apart(Scaled(), Scaled(), Scaled(torch.abs), inputs, "than 1 in gain", "weights")
    positive = Scaled()
    positive.forward = lambda x: x * positive.gain * positive.step.abs()
    opcase.assert_agrees(positive, Scaled(), *inputs)


def test_bfloat16_that_is_held_in_float16():
    def narrows(a, b):
        return (a.half().float() * b).bfloat16()

    told_apart(
        torch.mul, torch.mul, narrows, torch.randn(2, 9, 7).bfloat16(), "2^17", "large-values"
    )


def test_an_input_that_a_factor_of_zero_switches_off():
    def adds(a, c, beta):
        return a + beta * c if beta else a.clone()

    def multiplies(a, c, beta):
        return a + beta * c

    inputs = *torch.randn(2, 9, 7), 0.0
    told_apart(adds, adds, multiplies, inputs, "NaN in the unread part of c", "unread")
    with pytest.raises(AssertionError, match=r"beta=0\.0, and NaN"):
        opcase.assert_agrees(
            multiplies, adds, *inputs[:2], 0.5, thorough=True, unsupported=["non-finite"]
        )


def test_segments_off_the_grid_for_a_reference_that_takes_no_short_ones():
    def reference(x, starts):
        assert starts.diff().min() >= 10
        return segment_means(x, starts)

    def by_chunks(x, starts):
        return segment_means(x, starts // 16 * 16)

    inputs = torch.randn(80, 5), torch.tensor([0, 16, 64, 80])
    told_apart(reference, segment_means, by_chunks, inputs, "segments", "lengths")


def test_offsets_past_2_to_the_31_are_tried_only_where_the_gaps_take_no_memory():
    strides = set()

    def doubled(x):
        strides.add(x.stride())
        return 2 * x

    opcase.assert_agrees(
        doubled, lambda x: 2 * x, torch.randn(3, 5000), thorough=True, unsupported=["sizes"]
    )
    assert max(rows for rows, _ in strides) > 1 << 29 and max(step for _, step in strides) < 100


def test_a_page_table_that_counts_up():
    inputs = torch.randn(6, 4, 5), torch.arange(6).reshape(2, 3)

    def ignores(pages, table):
        return pages.reshape(2, 3, 4, 5).clone()

    def gathers(pages, table):
        return pages[table]

    told_apart(gathers, gathers, ignores, inputs, "other indices in table", "indices")


def segment_means(x, starts):
    return torch.stack(
        [part.sum(0) / max(len(part), 1) for part in x.tensor_split(starts[1:-1].long())]
    )


def test_an_empty_segment():
    def unguarded(x, starts):
        return torch.stack([part.mean(0) for part in x.tensor_split(starts[1:-1].long())])

    inputs = torch.randn(30, 5), torch.tensor([0, 9, 21, 30], dtype=torch.int32)
    told_apart(segment_means, segment_means, unguarded, inputs, "length 0 in starts", "lengths")


def test_a_stated_longest_segment_follows_the_offsets():
    seen = []

    def padded(x, starts, longest):
        seen.append(longest)
        ends = torch.minimum(starts[1:], starts[:-1] + longest)
        return torch.stack(
            [x[a:b].sum(0) / max(b - a, 1) for a, b in zip(starts, ends, strict=False)]
        )

    def reference(x, starts, longest):
        return segment_means(x, starts)

    opcase.assert_agrees(padded, reference, torch.randn(30, 5), torch.tensor([0, 9, 21, 30]), 12)
    assert max(seen) > 12


def test_minus_one_only_where_the_reference_has_a_rule_for_it():
    def wraps(table, ids):
        return table[ids]

    def skips(table, ids):
        return table[ids.clamp(min=0)] * (ids >= 0)[:, None]

    def compares(table, ids):
        return (ids[:, None] == torch.arange(len(table))).to(table.dtype) @ table

    inputs = torch.randn(9, 5), torch.tensor([4, 7, 2, 8, 2])
    told_apart(skips, skips, wraps, inputs, "-1 in ids", "minus-one")
    opcase.assert_agrees(skips, wraps, *inputs)
    opcase.assert_agrees(wraps, compares, *inputs)


def test_minus_one_where_the_reference_wraps_only_the_values_below():
    def stores(cache, new, slots):
        for row, slot in zip(new, slots.tolist(), strict=True):
            if slot != -1:
                cache[slot] = row

    def wraps(cache, new, slots):
        cache[slots] = new

    inputs = torch.randn(20, 5), torch.randn(3, 5), torch.tensor([7, 2, 12])
    told_apart(stores, stores, wraps, inputs, "-1 in slots", "minus-one")


def test_a_whole_row_of_minus_one():
    def mean(table, ids, least=1):
        return (table[ids.clamp(min=0)] * (ids >= 0)[..., None]).sum(1) / (ids >= 0).sum(
            1, True
        ).clamp(min=least)

    inputs = torch.randn(30, 5), torch.randperm(30)[:24].reshape(6, 4)
    told_apart(mean, mean, lambda *x: mean(*x, least=0), inputs, "-1 in ids", "minus-one")


def test_the_label_that_a_setting_ignores():
    def loss(x, target, ignored):
        return F.cross_entropy(x, target, ignore_index=ignored)

    def counts_all(x, target, ignored):
        return F.cross_entropy(x, target, ignore_index=ignored, reduction="sum") / len(x)

    inputs = torch.randn(8, 100), torch.randint(100, (8,)), -100
    told_apart(loss, loss, counts_all, inputs, "-100 in target", "minus-one")


def test_nan_past_a_length_that_the_example_has_at_its_most():
    def sliced(x, lengths):
        return torch.stack([row[:length].sum(0) for row, length in zip(x, lengths, strict=True)])

    def multiplied(x, lengths):
        return (x * (torch.arange(12) < lengths[:, None])[..., None]).sum(1)

    inputs = torch.randn(3, 12, 5), torch.tensor([12, 12, 12])
    told_apart(sliced, sliced, multiplied, inputs, "lengths, and NaN in the unread", "unread")


def test_nan_stays_in_its_sequence():
    def by_product(x, starts):
        at, counts = torch.arange(len(x)), starts.diff().clamp(min=1)[:, None]
        return ((starts[:-1, None] <= at) & (at < starts[1:, None])).float() @ x / counts

    inputs = torch.randn(30, 5), torch.tensor([0, 9, 21, 30])
    told_apart(segment_means, segment_means, by_product, inputs, "NaN in row 14", "non-finite")


@pytest.mark.parametrize("array", [torch.tensor, np.array])
def test_nan_where_the_reference_does_not_read(array):
    def sliced(x, lengths):
        return sum(row[:length].sum(0) for row, length in zip(x, lengths, strict=True))

    def multiplied(x, lengths):
        return (x * (array(np.arange(12)) < lengths[:, None])[..., None]).sum((0, 1))

    inputs = array(torch.randn(3, 12, 5).numpy()), array([7, 12, 3])
    told_apart(sliced, sliced, multiplied, inputs, "NaN in the unread part of x", "unread")
    opcase.assert_agrees(multiplied, multiplied, *inputs)


def test_a_cache_may_keep_the_nan_in_its_unused_slots():
    def step(cache, new, slots):
        cache[slots] = new
        return cache[slots].sum(1)

    opcase.assert_agrees(step, step, torch.randn(9, 5), torch.randn(2, 5), torch.tensor([7, 2]))


def test_nan_stays_in_its_row():
    def shifted_together(x):
        return (x - x.max() + 1).softmax(-1)

    def causal(x):
        return x.cumsum(0)

    softmax, inputs = nn.Softmax(-1), [torch.randn(9, 7).abs() + 2]
    told_apart(softmax, softmax, shifted_together, inputs, "NaN in row 4", "non-finite")
    opcase.assert_agrees(lambda x: torch.ones(9, 9).tril() @ x, causal, *inputs)


def test_a_setting_right_after_the_example():
    tables = {}

    def stale(x, base):
        return x * tables.setdefault(x.shape, base ** torch.arange(7))

    def fresh(x, base):
        return x * base ** torch.arange(7)

    told_apart(fresh, fresh, stale, [torch.randn(9, 7), 0.5], "base=0.25", "history")


def test_a_setting_that_makes_another_op_is_left_alone():
    stats = torch.randn(5), torch.rand(5) + 1, None, None
    opcase.assert_agrees(F.batch_norm, F.batch_norm, torch.randn(9, 5), *stats, False)
    opcase.assert_agrees(lambda x, p: x.clone(), F.dropout, torch.randn(9, 5), 0.0)


def test_a_transposed_input():
    def by_memory(x):
        y = torch.empty_like(x)  # which is transposed too
        y.as_strided([63], [1]).copy_(2 * x.flatten())
        return y

    def doubled(x):
        return 2 * x

    told_apart(doubled, doubled, by_memory, [torch.randn(9, 7)], "transposed", "transposed")


def is_dense(x):
    return torch.empty_like(x).stride() == x.stride()


def in_memory(x):
    return x.as_strided([x.numel()], [1])


def test_heads_and_tokens_swapped_in_memory():
    def doubled(x):
        x = x if is_dense(x) and x.stride(-1) == 1 else x.contiguous()
        return 2 * in_memory(x).view(x.shape)

    inputs, right = [torch.randn(2, 3, 5, 4)], lambda x: 2 * x
    told_apart(right, right, doubled, inputs, "x [60, 4, 12, 1]", "transposed")


def test_some_channels_of_an_image():
    def pooled(x):
        if x.stride(1) == 1:
            x = in_memory(x).view(2, 6, 6, 3).permute(0, 3, 1, 2)
        return F.avg_pool2d(x, 2)

    pool = nn.AvgPool2d(2)
    told_apart(pool, pool, pooled, [torch.randn(2, 3, 6, 6)], "[144, 1, 24, 4]", "transposed")


def test_one_input_transposed_and_the_other_not():
    def flat_sum(a, b):
        y = torch.empty_like(a)
        if not (is_dense(a) and is_dense(b)):
            return a + b
        in_memory(y).copy_(in_memory(a) + in_memory(b))
        return y

    told_apart(torch.add, torch.add, flat_sum, torch.randn(2, 9, 7), "transposed", "transposed")


def test_a_large_example_gets_the_same_kinds_in_one_call():
    with pytest.raises(AssertionError, match="64 times the size in row"):
        opcase.assert_agrees(lambda x: x.exp().log1p(), F.softplus, torch.randn(300, 300))


def test_the_gradients_are_varied_too():
    class ForgetsWeight(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            return x * weight

        @staticmethod
        def backward(ctx, dy):
            return dy, None

    with pytest.raises(AssertionError, match=r"other values than 1 in .*\ndx"):
        opcase.assert_agrees(ForgetsWeight, torch.mul, torch.randn(9, 7), torch.ones(7), grad=[0])


def test_a_gradient_that_was_not_asked_for_says_how_to_leave_it_out():
    def halves(x, table):
        return x * (table + table.detach()) / 2

    inputs = torch.randn(9, 7, requires_grad=True), torch.randn(7)
    with pytest.raises(AssertionError, match=r"as in grad=\['x'\]"):
        opcase.assert_agrees(halves, lambda x, table: x * table, *inputs, grad=True)
    opcase.assert_agrees(halves, lambda x, table: x * table, *inputs, grad=["x"])


def test_what_the_author_built_in_is_kept():
    def checking(x, unit, shares, gates, lower, starts, slots, boxes):
        holds = [
            torch.allclose(unit.norm(dim=-1), torch.ones(12)),
            torch.allclose(shares.sum(-1), torch.ones(12)) and (shares >= 0).all(),
            (gates <= 0).all(),
            not lower.triu(1).any() and (lower.diagonal() == 1).all(),
            starts[0] == 0 and starts[-1] == 12 and (starts.diff() >= 0).all(),
            len(slots.unique()) == 3 and slots.min() >= 0 and slots.max() < 12,
            (boxes[:, 2:] > boxes[:, :2]).all(),
        ]
        if not any(each.isnan().any() for each in (x, unit, shares, gates, lower, boxes)):
            broken.extend(at for at, held in enumerate(holds) if not held)
        return reference(x, unit, shares, gates, lower, starts, slots, boxes)

    def reference(x, unit, shares, gates, lower, starts, slots, boxes):
        y = lower @ (x + unit * shares * gates.exp()) + boxes.sum(1, keepdim=True)
        return y, segment_means(y, starts), y[slots]

    broken, corners = [], torch.rand(12, 2)
    x, a, b, c = torch.randn(4, 12, 10)
    lower = torch.randn(12, 12).tril(-1) + torch.eye(12)
    floats = x, F.normalize(a), b.softmax(-1), F.logsigmoid(c), lower
    integers = torch.tensor([0, 5, 9, 12]), torch.tensor([7, 2, 10])
    boxes = torch.cat([corners, corners + torch.rand(12, 2)], 1)
    opcase.assert_agrees(checking, reference, *floats, *integers, boxes)
    assert not broken


def test_an_index_out_of_range_never_reaches_an_op():
    """On a GPU it would end the context. The mode stands below opcase's own, as the device does."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Device(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            try:
                return op(*args, **(kwargs or {}))
            except (IndexError, RuntimeError) as error:
                asserted.append(error)
                raise

    def reference(table, ids):
        rows = F.embedding(ids, table) + table[ids] + table.gather(0, ids[:, None])
        return F.cross_entropy(rows, ids, reduction="none")

    asserted = []
    for ids in (torch.arange(5), torch.tensor([4, 0, 2, 2])):
        with Device():
            opcase.assert_agrees(reference, reference, torch.randn(9, 7), ids)
    assert not asserted


def test_thorough_finds_the_axes_that_stay_equal():
    shapes = set()

    def attention(q, k, v, tile=1):
        shapes.add((len(q), len(k), len(v)))
        k, v = (F.pad(x, (0, 0, 0, -len(x) % tile)) for x in (k, v))
        return (q @ k.T / 3).softmax(-1) @ v

    def reference(q, k, v):
        return (q @ k.T / 3).softmax(-1) @ v

    inputs, tiled = torch.randn(3, 8, 5), lambda q, k, v: attention(q, k, v, 8)
    opcase.assert_agrees(tiled, reference, *inputs)
    with pytest.raises(AssertionError, match=r"axis 0 of k and axis 0 of v at 2:(?s:.*)\"sizes\""):
        opcase.assert_agrees(tiled, reference, *inputs, thorough=True)
    assert {(2, 8, 8), (3, 8, 8), (63, 8, 8), (65, 8, 8)} <= shapes
    assert all(keys == values for _, keys, values in shapes)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda x: x.sum(1) if x.stride(0) else x[0].sum().expand(3) * 0, "expanded along axis 0"),
        (lambda x: x.nan_to_num(0, math.inf, -math.inf).sum(1), "nan as a prefix"),
        (lambda x: x[:65536].sum(1).repeat(2)[: len(x)] * (len(x) <= 65536), "at 65543"),
        (lambda x: x.sum(1).squeeze(), "at 1:\ny has shape []"),
    ],
)
def test_thorough_has_the_derived_tests(wrong, words):
    opcase.assert_agrees(wrong, lambda x: x.sum(1), torch.randn(3, 5))
    with pytest.raises(AssertionError) as caught:
        opcase.assert_agrees(wrong, lambda x: x.sum(1), torch.randn(3, 5), thorough=True)
    assert words in str(caught.value)


def dequantised(codes, scales):
    return codes * scales.repeat_interleave(8, 1)


def last_keys(q, k):
    if len(q) > len(k):
        raise ValueError("more queries than keys")
    return (q @ k.T).tril(len(k) - len(q))


@pytest.mark.parametrize(
    ("reference", "wrong", "inputs", "words"),
    [
        (
            dequantised,
            lambda codes, scales: dequantised(codes, scales) * (scales.shape[1] % 2 == 0),
            lambda: (torch.randn(3, 32), torch.randn(3, 4)),
            "axis 1 of codes at 24, and axis 1 of scales at 3",
        ),
        (
            last_keys,
            lambda q, k: (q @ k.T).tril(),
            lambda: (torch.randn(6, 4), torch.randn(6, 4)),
            "axis 0 of q at 2",
        ),
        (
            lambda x, up: F.max_pool1d(x, 4, ceil_mode=up),
            lambda x, up: F.max_pool1d(F.pad(x, (0, -x.shape[1] % 4 * up)), 4),
            lambda: (torch.randn(30, 9), False),
            "up=True",
        ),
        (
            torch.floor_divide,
            lambda a, b: torch.div(a, b, rounding_mode="trunc"),
            lambda: (torch.randint(100, (40,)), torch.randint(1, 9, (40,))),
            "both signs in",
        ),
        (
            lambda x, mask: torch.where(mask, x, 0).sum(1) / mask.sum(1).clamp(min=1),
            lambda x, mask: torch.where(mask, x, 0).sum(1) / mask.sum(1),
            lambda: (torch.randn(8, 30), torch.rand(8, 30) < 0.6),
            "a row of mask that is all False",
        ),
    ],
)
def test_thorough_leaves_the_examples_shapes_and_range(reference, wrong, inputs, words):
    opcase.assert_agrees(wrong, reference, *inputs())
    with pytest.raises(AssertionError) as caught:
        opcase.assert_agrees(wrong, reference, *inputs(), thorough=True)
    assert words in str(caught.value)


def test_a_random_op_is_judged_whole_and_on_other_data():
    def noisy(x):
        return x + torch.randn_like(x) / 100

    def spoilt(x):
        y = noisy(x)
        y[150] = 0
        return y

    first = []
    stale = lambda x: noisy((first.append(x.clone()), first[0])[1])  # noqa: E731
    opcase.assert_agrees(noisy, noisy, torch.randn(300, 70), random=True)
    for wrong, x in ((spoilt, torch.randn(300, 70)), (stale, torch.randn(9, 7))):
        with pytest.raises(AssertionError, match="not distributed as the reference's"):
            opcase.assert_agrees(wrong, noisy, x, random=True)


def test_a_label_that_the_candidate_ignores_by_default():
    def loss(x, labels, ignore_index=-100, is_right=True):
        total = F.cross_entropy(x, labels, ignore_index=ignore_index, reduction="sum")
        return total / ((labels != ignore_index).sum() if is_right else len(labels))

    def by_all_rows(x, labels, ignore_index=-100):
        return loss(x, labels, ignore_index, is_right=False)

    inputs = [torch.randn(24, 50), torch.randint(50, (24,))]
    told_apart(F.cross_entropy, loss, by_all_rows, inputs, "-100 in target", "minus-one")


def test_padding_that_a_shorter_row_leaves_nothing_to_see_may_hold_anything_finite():
    def visible(mask):
        distances = torch.arange(12)[:, None] - torch.arange(12)
        return (distances >= 0) & (distances < 8) & mask.bool()[:, None]

    def eager(q, k, v, mask):
        hidden = torch.where(visible(mask), 0.0, torch.finfo(q.dtype).min).to(q.dtype)
        return (q @ k.mT / 4 + hidden).softmax(-1) @ v

    def fused(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, visible(mask))

    def plain(q, k, v, mask):
        return (q @ k.mT / 4).masked_fill(~visible(mask), -math.inf).softmax(-1) @ v

    qkv = torch.randn(3, 2, 12, 16).clone()
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    opcase.assert_agrees(fused, eager, *qkv, mask)
    with pytest.raises(AssertionError, match="rows of length 1"):
        opcase.assert_agrees(plain, eager, *qkv, mask)
    with pytest.raises(AssertionError, match="all lie where mask is 0"):
        opcase.assert_agrees(fused, eager, *qkv, mask.flip(1))
