"""The references of MLU-OPS' detection, point-cloud and sparse ops, against what is independent."""

import numpy as np
import pytest

import opcase
from opcase_kernels.polygons import rotated_iou, shared_area

# These take most of the time and the memory of MLU-OPS' cases.
LARGE = (
    *("dcn_backward_data", "masked_col2im_forward", "moe_dispatch_forward", "psamask_backward"),
    *("moe_dispatch_backward_gate", "roi_crop_forward", "roialign_forward", "roipoint_pool3d"),
    *("rotated_feature_align_backward", "tin_shift_forward", "tin_shift_backward"),
    *("deform_roi_pool_forward", "three_interpolate_forward"),
)


def test_each_reference_gives_what_upstreams_baseline_stored(shared):
    cases = opcase.load(shared / "cases" / "mlu-ops-stored")
    assert (len(cases), len({case.op for case in cases})) == (181, 58)
    for case in cases:
        stored, computed = case.expected(), case.call("reference")
        assert stored.keys() == computed.keys()
        for name, values in stored.items():
            # The reference's values are float64, so this shows that these are the stored ones.
            assert values.dtype == computed[name].dtype, case
            size = np.abs(values[np.isfinite(values)]).max(initial=0)
            allowed = 1e-5 * float(size) if values.dtype.kind == "f" else 0
            np.testing.assert_allclose(
                np.float64(computed[name]), np.float64(values), 0, allowed, err_msg=f"{case} {name}"
            )
        case.check(computed)


def test_upstreams_own_cases_pass_with_its_verdict_and_with_ours(cli, shared):
    ops = [folder.name for folder in (shared / "cases" / "mlu-ops-stored").glob("*/")]
    folders = [shared / "cases" / "mlu-ops" / op for op in ops if op not in LARGE]
    folders.append(shared / "cases" / "mlu-ops" / "mutual_information_backward")
    flags = ["--backend=reference", "--no-check=reruns,gradient", "--compat=mluop"]
    run = cli("run", *(folder for folder in folders if folder.is_dir()), *flags)
    assert (run.failures, run.skipped) == ({}, []) and len(run.passed) > 55
    (differing,) = (name for name, test in run.tests.items() if "without --compat" in str(test))
    assert "dvoxel has 150 values, but its shape needs 170" in run.tests[differing]["warnings"]


UPSTREAM_KERNELS = """
    import numpy as np
    import opcase

    def nearest(scale):
        def kernel(queries, known):
            x, y, z = np.moveaxis(queries[:, :, None] - known[:, None], -1, 0)
            squares = (x * x + y * y + z * z) * np.float32(scale)
            return np.sort(squares)[..., :3], np.int32(np.argsort(squares)[..., :3])
        return kernel

    opcase.kernel("three_nn_forward", "mine")(nearest(1))
    opcase.kernel("three_nn_forward", "off_by_a_bit")(nearest(1 + 2**-22))

    @opcase.kernel("dynamic_point_to_voxel_forward", "mine")
    def voxels(feats, coords, *, out):
        coords[(coords < 0).any(1)] = -1
        sites = sorted({tuple(row) for row in coords.tolist() if row[0] >= 0})
        out[2][:], out[4][0] = -1, len(sites)
        for at, site in enumerate(sites):
            own = (coords == site).all(1)
            out[0][at], out[1][at], out[2][own], out[3][at] = feats[own].max(0), site, at, own.sum()
"""


@pytest.mark.parametrize("flags", [[], ["--compat=mluop"]])
def test_a_kernel_like_upstreams_passes_a_threshold_of_zero(cli, write, flags):
    """One adds in float32. The other overwrites its input, and leaves its spare rows as poison."""
    exact = "test_param { error_func: DIFF3 error_threshold: 0 }"
    for op in ("three_nn_forward", "dynamic_point_to_voxel_forward"):
        write(f"cases/{op}.prototxt", f'op_name: "{op}" {exact}')
    run = cli("run", "--plugin", write("mine.py", UPSTREAM_KERNELS), *flags)
    (message,) = run.failures.values()
    assert len(run.passed) == 2 and "dist2: DIFF3 is" in message


def test_a_short_list_is_padded_only_as_upstream_reads_it(cli, write):
    text = """op_name: "abs" test_param { error_func: DIFF3 error_threshold: 0 } device: GPU
        input { id: "x" shape { dims: 4 } value_f: [-1, 2] }
        output { id: "y" value_f: [1, 2, 0, 0] }"""
    path = write("short.prototxt", text)
    assert "has 2 values, but its shape needs 4" in cli("run", path).failures["abs.short/numpy"]
    (test,) = cli("run", path, "--compat=mluop").tests.values()
    assert not test.get("failures") and "the rest are zeros" in test["warnings"]


def test_overlaps_are_exact_where_edges_nearly_coincide():
    boxes = opcase.Rng("boxes").uniform(
        np.array([0, 0, 1, 1, -4]), np.array([99, 99, 99, 99, 4]), (500, 5)
    )
    turned, narrower = boxes + np.array([0, 0, 0, 0, np.pi]), boxes * np.array([1, 1, 0.75, 1, 1])
    for dtype, error in ((np.float64, 1e-12), (np.float32, 1e-4)):
        for other, iou in ((boxes, 1), (turned, 1), (narrower, 0.75)):
            np.testing.assert_allclose(rotated_iou(dtype(boxes), dtype(other)), iou, error)


def test_overlaps_of_any_polygons_match_a_count_of_pixels():
    rng, centres = opcase.Rng("polygons"), (np.indices((300, 300)).reshape(2, -1).T + 0.5) / 150 - 1

    def covered(polygon):
        (x, y), inside = centres.T, False
        for (x0, y0), (x1, y1) in zip(polygon, np.roll(polygon, -1, 0), strict=True):
            inside ^= ((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) * (x1 - x0) / (y1 - y0))
        return inside

    quadrants = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]])
    for turn in (1, -1) * 5:
        a, b = rng.uniform(0, 0.7, (2, 4, 2)) * quadrants + rng.uniform(-0.3, 0.3, (2, 1, 2))
        counted = np.mean(covered(a) & covered(b)) * 4
        assert shared_area(a[None], b[None, ::turn])[0] == pytest.approx(counted, abs=1e-3)


def outputs(op, **stated):
    return list(opcase.make_case(op, F="float64", **stated).expected().values())


def slope(function, at, direction, step=1e-6):
    return (function(at + step * direction) - function(at - step * direction)) / (2 * step)


def test_the_deformable_pools_offset_gradient_is_true_within_the_map():
    rng = opcase.Rng("deform")
    given = {"x": rng.uniform(-1, 1, (1, 12, 12, 3)), "rois": np.array([[0, 3.2, 2.6, 8.3, 9.1]])}
    (offset, direction), dy = rng.uniform(-1, 1, (2, 1, 2, 3, 2)), rng.uniform(-1, 1, (1, 3, 2, 3))
    _, doffset = outputs("deform_roi_pool_backward", dy=dy, offset=offset, **given)

    def loss(offset):
        return np.sum(dy * outputs("deform_roi_pool_forward", offset=offset, **given)[0])

    assert np.sum(doffset * direction) == pytest.approx(slope(loss, offset, direction))


def test_the_dispatch_gradients_are_true_for_distinct_rows():
    given = opcase.make_case("moe_dispatch_forward", F="float64").inputs()
    routes = {name: given[name] for name in ("experts", "places")}
    ddispatch, given["dispatch"] = given["dispatch"], 0 * given["dispatch"]
    loss = np.sum(ddispatch * outputs("moe_dispatch_forward", **given)[0])
    (dx,) = outputs(
        "moe_dispatch_backward_data", gates=given["gates"], ddispatch=ddispatch, **routes
    )
    (dgates,) = outputs("moe_dispatch_backward_gate", x=given["x"], ddispatch=ddispatch, **routes)
    assert np.sum(dx * given["x"]) == pytest.approx(loss) == np.sum(dgates * given["gates"])


def test_any_sample_may_win_a_shared_row():
    routes = dict.fromkeys(("experts", "places"), np.int32([0, 0]))
    x = np.float32([[1, 2], [3, 4]])
    case = opcase.make_case(
        "moe_dispatch_forward",
        gates=np.float32([1, 1]),
        x=x,
        dispatch=0 * x,
        num_experts=1,
        capacity=2,
        **routes,
    )
    case.check(np.float32([[1, 4], [0, 0]]))
    with pytest.raises(AssertionError, match="elements are wrong"):
        case.check(np.float32([[4, 6], [0, 0]]))


@pytest.mark.parametrize(("height", "last_row"), [(56, 55), (57, 57)])
def test_bin_edges_are_those_of_float32(height, last_row):
    """There 7 * (57 / 7) is just over 57, so the last bin takes a row from beyond the region."""
    x, rois = np.arange(64.0).reshape(1, 64, 1, 1), np.array([[0, 0, 0, 0, height - 1.0]])
    y, _ = outputs("roi_pooling_forward", x=x, rois=rois, pooled_height=7, pooled_width=1)
    assert y.max() == last_row


@pytest.mark.parametrize(
    ("op", "name", "value", "words"),
    [
        ("roialign_forward", "rois", 2, "rois holds 2, outside 0..1"),
        ("roi_pooling_backward", "argmax", -2, "argmax holds -2"),
        ("roi_crop_forward", "grid", np.nan, "not finite"),
        ("three_interpolate_forward", "idx", 99, "idx holds 99"),
        ("ms_deform_attn_forward", "starts", 99, "a level outside"),
        ("dynamic_point_to_voxel_backward", "voxel_feats", 9, "none of its voxel's points"),
        ("get_indice_pairs", "indices", 0, "a site twice"),
        ("indice_convolution_forward", "pairs", -1, "pairs holds -1"),
        ("masked_col2im_forward", "rows", -1, "rows holds -1"),
        ("active_rotated_filter_forward", "idx", 1, "a permutation"),
        ("nms_rotated", "scores", np.nan, "a score is NaN"),
    ],
)
def test_invalid_values_are_named(op, name, value, words):
    inputs = opcase.make_case(op).inputs()
    inputs[name][...] = value
    with pytest.raises(opcase.CaseError, match=words):
        opcase.make_case(op, **inputs).expected()


def test_a_ball_query_in_bfloat16_may_tip_many_points_of_a_row():
    case = opcase.make_case("ball_query", B=1, M=64, N=256, nsample=256, F="bfloat16")
    centres, points = case.inputs().values()
    is_in = np.square(centres[:, :, None] - points[:, None]).sum(-1) < 1
    idx = np.int32(np.argsort(~is_in, kind="stable"))
    idx = np.where(np.arange(256) < is_in.sum(-1, keepdims=True), idx, idx[..., :1])
    assert (idx != case.expected()["idx"]).any()
    case.check(idx)
    idx[0, 0] = np.roll(idx[0, 0], -1)
    with pytest.raises(AssertionError, match="elements are wrong"):
        case.check(idx)


def test_a_filter_labelled_array_is_dhwcn_and_is_written_back_as_it_was(load, tmp_path):
    (case,) = load('op_name: "indice_convolution_forward" input { id: "w" layout: LAYOUT_ARRAY }')
    assert case.spec["w"] == opcase.TensorSpec((3, 1, 3, 5, 4), "float32", "DHWCN")
    case.save(tmp_path / "saved.prototxt")
    assert "DHWCN" not in (tmp_path / "saved.prototxt").read_text()
    assert opcase.load(tmp_path / "saved.prototxt")[0].spec == case.spec
