"""ONNX Runtime and PyTorch, as kernels, pass the bundled sweeps where the definitions agree."""

from functools import lru_cache

import numpy as np
import pytest

import opcase

pytestmark = pytest.mark.extras


@lru_cache
def session(kind, dtypes, attributes):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    helper, names = onnx.helper, [f"in{at}" if dtype else "" for at, dtype in enumerate(dtypes)]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
        for name, dtype in zip(names, dtypes, strict=True)
        if name
    ]
    node = helper.make_node(kind, names, ["out"], **dict(attributes))
    graph = helper.make_graph([node], kind, inputs, [helper.make_empty_tensor_value_info("out")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    return runtime.InferenceSession(model.SerializeToString(), options)


def onnx_node(kind, *inputs, **attributes):
    dtypes = tuple("" if x is None else x.dtype.name for x in inputs)
    feeds = {f"in{at}": np.ascontiguousarray(x) for at, x in enumerate(inputs) if x is not None}
    return session(kind, dtypes, tuple(attributes.items())).run(None, feeds)[0]


def channels_first(x):
    return None if x is None else np.float32(x).transpose(0, 3, 1, 2)


def channels_last(y, like):
    return y.transpose(0, 2, 3, 1).astype(like.dtype)


def roi_align(x, rois, *, pooled_height, pooled_width, sampling_ratio, spatial_scale, aligned):
    y = onnx_node(
        "RoiAlign",
        *(channels_first(x), np.float32(rois[:, 1:]), np.int64(rois[:, 0])),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=pooled_height,
        output_width=pooled_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )
    return channels_last(y, x)


def max_roi_pool(x, rois, *, spatial_scale, spec):
    """ONNX has no argmax, so each maximum is looked up in its image and channel."""
    pooled = {"pooled_shape": spec["y"].shape[1:3], "spatial_scale": spatial_scale}
    y = channels_last(onnx_node("MaxRoiPool", channels_first(x), np.float32(rois), **pooled), x)
    pixels = x[np.int64(rois[:, 0])].reshape(len(rois), 1, 1, -1, x.shape[3])
    matches = pixels == y[:, :, :, None]
    return y, np.where(matches.any(3), matches.argmax(3), -1).astype(np.int32)


def non_max_suppression(boxes, scores, *, out, mode, input_layout, box_mode, **p):
    boxes = np.float32(boxes.swapaxes(-1, -2) if input_layout.endswith("ATTR_NUM") else boxes)
    kept = onnx_node(
        "NonMaxSuppression",
        np.array(boxes, ndmin=3),
        np.array(scores, np.float32, ndmin=3),
        np.array([p["max_output_boxes"]]),
        *(np.float32([p[name]]) for name in ("iou_threshold", "confidence_threshold")),
        center_point_box=int(box_mode == "NMS_BOX_CENTER"),
    )
    if p["pad_to_max_output_size"]:
        out[0][...] = 0
    if mode == "NMS_INDICES":
        kept = kept[:, 2]
    elif mode != "NMS_BATCH_AND_CLASS":
        kept = np.column_stack([scores, boxes])[kept[:, 2]]
    result = out[0].T if mode == "NMS_CONFIDENCE_AND_POS_2" else out[0]
    result[: len(kept)], out[1][0] = kept, len(kept)


def deform_conv(x, offset, mask, w, bias, *, pad, stride, dilation, conv_group, deformable_group):
    y = onnx_node(
        "DeformConv",
        *map(channels_first, (x, w, offset)),
        None if bias is None else np.float32(bias),
        channels_first(mask),
        pads=(pad[0], pad[2], pad[1], pad[3]),
        strides=stride,
        dilations=dilation,
        group=conv_group,
        offset_group=deformable_group,
    )
    return channels_last(y, x)


def crop(x, grid):
    from torch.nn.functional import grid_sample

    images = x.permute(0, 3, 1, 2).repeat_interleave(len(grid) // len(x), 0)
    return grid_sample(images, grid.flip(-1), align_corners=True).permute(0, 2, 3, 1)


def attention(value, shapes, starts, loc, weight):
    from torch.nn.functional import grid_sample

    (B, _, M, C), y = value.shape, 0
    for level, (height, width) in enumerate(shapes.tolist()):
        maps = value[:, starts[level] :][:, : height * width].permute(0, 2, 3, 1)
        grid = 2 * loc[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        samples = grid_sample(maps.reshape(B * M, C, height, width), grid, align_corners=False)
        y = y + (samples.unflatten(0, (B, M)).permute(0, 3, 1, 4, 2) * weight[..., level, :, None])
    return y.sum(3)


def gradients(function, floats, dy):
    import torch

    with torch.enable_grad():
        floats = [x.detach().requires_grad_() for x in floats]
        return torch.autograd.grad(function(*floats), floats, dy)


def crop_backward(dy, grid, *, spec):
    return gradients(lambda x: crop(x, grid), [dy.new_zeros(spec["dx"].shape)], dy)


def attention_backward(value, shapes, starts, loc, weight, dy):
    return gradients(lambda v, *rest: attention(v, shapes, starts, *rest), [value, loc, weight], dy)


TORCH = {"framework": "torch"}


@pytest.mark.parametrize(
    ("op", "kernel", "declared"),
    [
        # ONNX's max is that of the four weighted pixels of a sample.
        ("roialign_forward", roi_align, {"params": {"pool_mode": [1]}}),
        # In 16 bits a value occurs twice in an image, which defeats the look-up.
        ("roi_pooling_forward", max_roi_pool, {"where": "F == 'float32' or C == 1"}),
        ("nms", non_max_suppression, {"where": "width == 4 and offset == 0"}),
        ("dcn_forward", deform_conv, {}),
        ("roi_crop_forward", crop, TORCH),
        ("roi_crop_backward", crop_backward, TORCH),
        ("ms_deform_attn_forward", attention, TORCH),
        ("ms_deform_attn_backward", attention_backward, TORCH),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_library_passes_the_sweep(repo, op, kernel, declared):
    if declared is not TORCH:
        pytest.importorskip("onnxruntime")
    verdicts = [case.run(kernel, **declared) for case in opcase.load(repo / "cases" / op)]
    assert [verdict.message for verdict in verdicts if verdict.status == "failed"] == []
    assert sum(map(bool, verdicts)) >= 4
