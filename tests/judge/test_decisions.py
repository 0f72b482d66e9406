"""Ops that jump: either side of a threshold or a tie passes, but only as a whole answer."""

import numpy as np
import pytest

import opcase
from opcase.errors import DeclarationError

# The second box overlaps the first by exactly a half, and the third overlaps only the second.
BOXES = np.float32([[0, 0, 4, 4], [0, 0, 4, 8], [0, 2, 4, 8], [20, 20, 24, 24]])
SCORES = np.float32([0.9, 0.8, 0.7, 0.6])


def cause_of(case, *outputs):
    try:
        case.check(outputs)
    except AssertionError as error:
        return error.cause
    return ""


def passes(case, *outputs):
    return not cause_of(case, *outputs)


def listing(kept, capacity, count=None):
    result = np.int32([*kept, *[-7] * (capacity - len(kept))])
    return result, np.int32([len(kept) if count is None else count])


def nms_case(boxes=BOXES, scores=SCORES, iou_threshold=0.5):
    stated = {"iou_threshold": iou_threshold, "max_output_boxes": len(scores)}
    return opcase.make_case("nms", boxes=boxes, scores=scores, **stated)


def test_either_side_of_an_exact_threshold_passes_whole():
    case = nms_case()
    assert passes(case, *listing([0, 1, 3], 4)) and passes(case, *listing([0, 2, 3], 4))
    for kept in ([0, 1, 2, 3], [0, 3], [0, 3, 2]):
        assert cause_of(case, *listing(kept, 4)) == "values"
    assert cause_of(nms_case(iou_threshold=0.501), *listing([0, 2, 3], 4)) == "values"


def test_the_count_belongs_to_the_same_decision():
    case = nms_case(BOXES[[0, 1, 3]], SCORES[:3])
    assert passes(case, *listing([0, 1, 2], 3)) and passes(case, *listing([0, 2], 3))
    assert cause_of(case, *listing([0, 1, 2], 3, count=2)) == "values"
    assert cause_of(case, *listing([0, 2, 2], 3)) == "values"


def test_many_equal_scores_may_come_in_any_order_but_not_twice():
    corners = 10 * np.arange(40, dtype=np.float32)[:, None]
    case = nms_case(corners + np.float32([0, 0, 4, 4]), np.float32(1 - np.arange(40) // 2 / 32))
    pairs = np.arange(40).reshape(20, 2)
    shuffled = np.where(opcase.Rng("order").uniform(0, 1, (20, 1)) < 0.5, pairs, pairs[:, ::-1])
    assert passes(case, *listing(shuffled.ravel(), 40))
    assert cause_of(case, *listing([0, 0, *range(2, 40)], 40)) == "values"


def test_rotated_boxes_with_one_score_may_come_in_any_order():
    pairs = np.arange(300, dtype=np.float32)[:, None] // 2
    boxes = np.float32([10, 0, 0, 0, 0]) * pairs + np.float32([0, 0, 4, 3, 1])
    case = opcase.make_case("nms_rotated", boxes=boxes, scores=np.ones(300, np.float32))
    kept = 2 * opcase.Rng("order").permutation(150) + np.arange(150) % 2
    assert passes(case, *listing(kept, 300))
    case = opcase.make_case("nms_rotated", boxes=boxes[:4], scores=np.float32([2, 2, 1, 1]))
    for wrong in ([3, 0], [1], [0, 1, 2]):
        assert cause_of(case, *listing(wrong, 4)) == "values"


def test_each_answer_decides_on_its_own():
    centres = np.float32(np.arange(60)[None, :, None] * [8, 0, 0])
    points = np.concatenate([centres + np.float32([0, 1, 0]), centres + np.float32([0, 0, 0.5])], 1)
    case = opcase.make_case("ball_query", centres=centres, points=points, nsample=2)
    on_sphere, inside = np.arange(60, dtype=np.int32), np.arange(60, 120, dtype=np.int32)
    first = np.where(on_sphere % 3 == 0, on_sphere, inside)
    assert passes(case, np.stack([first, inside], -1)[None])
    assert cause_of(case, np.stack([first, first], -1)[None]) == "values"


def test_a_kernel_that_decides_in_float32_passes_on_a_lattice():
    points = np.float32(opcase.Rng("lattice").integers(0, 60, (400, 3)) / 10)
    size, extent = np.float32([0.1, 0.1, 0.1]), np.float32([0, 0, 0, 6, 6, 6])
    stated = {"points": points, "voxel_size": size, "coors_range": extent}
    case = opcase.make_case("voxelization", **stated, max_voxels=400, max_points=1)
    coors = np.int32(points / size)[:, ::-1]
    assert len(np.unique(coors, axis=0)) == 400 and (coors != case.expected()["coors"]).sum() > 100
    assert passes(case, points[:, None], coors, np.ones(400, np.int32), np.int32([400]))


def test_floats_may_not_mix_two_decisions():
    x = np.float32([0.3, -0.2, 0.1, 0.4, 2e-7, 0.7]).reshape(1, 6, 1, 1)
    inputs = {"x": x, "image_size": np.int32([[64, 64]]), "anchors": np.int32([3, 4])}
    case = opcase.make_case("yolo_box", **inputs, iou_aware=False, conf_thresh=0.5)
    boxes, scores = map(np.float32, case.expected().values())
    assert passes(case, boxes, scores) and passes(case, 0 * boxes, 0 * scores)
    with pytest.raises(AssertionError, match=r"the answer at \[0, 0, 0\] mixes"):
        case.check((boxes, 0 * scores))


def test_the_other_decision_is_held_to_the_bound():
    known = np.float32([[[1, 0, 0], [0, 1, 0], [0, 0, 2], [0, 0, 3]]])
    case = opcase.make_case("three_nn_forward", queries=0 * known[:, :1], known=known)
    dist2, swapped = np.float32([[[1, 1, 4]]]), np.int32([[[1, 0, 2]]])
    assert passes(case, dist2, swapped)
    assert cause_of(case, dist2 * np.float32(1.0002), swapped) == "values"


def test_zeros_tie_too():
    x, rois = np.zeros((1, 2, 2, 3), np.float32), np.float32([[0, 0, 0, 1, 1]])
    case = opcase.make_case("roi_pooling_forward", x=x, rois=rois, pooled_height=1, pooled_width=1)
    y = np.zeros((1, 1, 1, 3), np.float32)
    assert passes(case, y, np.int32([[[[3, 0, 2]]]]))
    assert cause_of(case, y, np.int32([[[[3, 0, 4]]]])) == "values"


def test_stored_outputs_fix_the_decision(load):
    text = """op_name: "three_nn_forward"
        input { id: "queries" shape { dims: [1, 1, 3] } value_f: [0, 0, 0] }
        input { id: "known" shape { dims: [1, 3, 3] } value_f: [1, 0, 0, 0, 1, 0, 0, 0, 2] }"""
    stored = 'output { id: "idx" value_i: [0, 1, 2] }'
    last_wins = np.float32([[[1, 1, 4]]]), np.int32([[[1, 0, 2]]])
    assert passes(*load(text), *last_wins)
    assert cause_of(*load(text + stored, "stored.prototxt"), *last_wins) == "values"


def test_an_exact_input_is_not_moved_off_its_edge():
    """The region starts at 1.5, which is rounded up, and any smaller number down."""
    x = np.float32([9, 8, 1, 2]).reshape(1, 1, 4, 1)
    stated = {
        "x": x,
        "rois": np.float32([[0, 1.5, 0, 3, 0]]),
        "pooled_height": 1,
        "pooled_width": 1,
    }
    case = opcase.make_case("roi_pooling_forward", **stated)
    assert passes(case, np.float32([[[[2]]]]), np.int32([[[[3]]]]))
    assert cause_of(case, np.float32([[[[8]]]]), np.int32([[[[1]]]])) == "values"


def test_an_index_among_floats_is_never_moved():
    x = np.float32(opcase.Rng("x").uniform(-1, 1, (2, 4, 4, 3)))
    rois = np.float32([[1, 0.3, 0.4, 9, 11]])
    case, other = (
        opcase.make_case("roialign_forward", x=each, rois=rois) for each in (x, x[::-1].copy())
    )
    assert passes(case, np.float32(case.expected()["y"]))
    assert cause_of(case, np.float32(other.expected()["y"])) == "values"


def test_reruns_keep_the_exact_values_of_a_written_input(judge):
    seen = set()

    def kernel(dy, rois, argmax, *, out):
        seen.add(rois[0, 0].item())
        out[0][...] = 0
        out[0][1, 0, 0] = dy.sum((0, 1, 2), np.float32)

    text = """op_name: "roi_pooling_backward"
        input { id: "rois" shape { dims: [1, 5] } value_f: [1, 0.25, 0.25, 0.25, 0.25] }"""
    assert judge(text, kernel, unsupported=["history"]) and seen == {1}


def test_any_kernel_may_overwrite_a_scratch_input_and_no_other(judge):
    @opcase.op(
        inputs={"x": "float32[n]", "work": opcase.Tensor("float32[n]", scratch=True)},
        outputs={"y": "float32[n]"},
    )
    def add_into_scratch(x, work):
        return x + work

    text = 'op_name: "add_into_scratch"'
    assert judge(text, lambda x, work: np.add(x, work, out=work).copy())
    assert judge(text, lambda x, work: np.add(x, work, out=x).copy()).cause == "memory"


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_an_op_that_copies_is_exact(dtype):
    case = opcase.make_case("tin_shift_forward", F=dtype)
    y = case.expected()["y"].astype(dtype)
    assert np.isin(y[y != 0], case.inputs()["x"]).all() and passes(case, y)
    y.flat[y.argmax()] = np.nextafter(y.max(), y.dtype.type(0))
    assert cause_of(case, y) == "values"


def test_a_fixed_layout_is_the_default_and_the_only_one(load):
    (case,) = load('op_name: "psamask_forward" input { id: "x" layout: LAYOUT_ARRAY }')
    assert [tensor.layout for tensor in case.spec.values()] == ["NHWC", "NHWC"]
    (case,) = load('op_name: "psamask_forward" input { id: "x" layout: LAYOUT_NCHW }')
    assert "x has the layout NCHW, not NHWC" in case.run("reference").message


def test_a_parameter_that_is_a_dim_follows_the_shapes():
    case = opcase.make_case("moe_dispatch_backward_gate", x=opcase.TensorSpec((6, 4), "float32"))
    assert (case.params["samples"], case.params["hidden"]) == (6, 4)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"decided_per": "n"}, "takes a list"),
        ({"decided_per": ["m"]}, "no output has the dims"),
        ({"decided_per": [], "outputs": {"y": "float32[?]"}}, "fixed size"),
        ({"exact": {"y": True}}, "y is an output"),
        ({"exact": {"z": True}}, "unknown input or parameter z"),
        ({"inputs": {"x": opcase.Tensor("float32[n]", layout="NWHC")}}, "unknown layout"),
    ],
)
def test_a_wrong_declaration_is_refused(keywords, words):
    signature = {"inputs": {"x": "float32[n]"}, "outputs": {"y": "float32[n]"}, "name": "wrong"}
    with pytest.raises(DeclarationError, match=words):
        opcase.op(**signature | keywords)(lambda x: x)
