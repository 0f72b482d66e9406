"""Right kernels of bundled ops that are other people's work, or follow their algorithms.

aten      one call of PyTorch's
eager     PyTorch step by step in the tensors' own dtype, as model code is written
xla       JAX's functions, compiled
ort       ONNX Runtime
emulated  FlashAttention-2 and split-K, which round where the GPU kernels do

They declare which calls they take, and nothing about their accuracy.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import torch
import torch.nn.functional as F

import opcase

BACKENDS = ("aten", "eager", "xla", "ort", "emulated")
# The ops on which the verdict's rules were worked out, and those that were kept aside.
TUNED = ("attention", "cross_entropy", "div", "layer_norm", "log", "matmul", "rms_norm_backward")
TUNED += ("lgamma", "softmax", "sqrt")
HELD_OUT = ("attention_backward", "cumsum", "gelu", "layer_norm_backward", "logcumsumexp")
HELD_OUT += ("rms_norm", "silu", "softmax_backward", "swiglu")

FLOATS = ["float32", "float16", "bfloat16"]
PLAIN_ATTENTION = "not mask.present and not kv_lengths.present and B * L * S > 0"
BLOCK = 64
SPLITS = 8


def kernel(op, backend, **declared):
    framework = {"xla": "jax", "ort": "numpy"}.get(backend, "torch")
    dtypes = FLOATS[:2] if backend == "ort" else FLOATS
    return opcase.kernel(op, backend, framework=framework, dtypes=dtypes, **declared)


def gradients(function, inputs, dy):
    leaves = [x if x is None else x.detach().clone().requires_grad_() for x in inputs]
    with torch.enable_grad():
        function(*leaves).backward(dy.contiguous())
    return tuple(x if x is None else x.grad for x in leaves)


# PyTorch


def aten_attention(q, k, v, mask=None, kv_lengths=None, *, is_causal, scale):
    q, k, v = (x.contiguous() for x in (q, k, v))
    return F.scaled_dot_product_attention(
        q, k, v, is_causal=is_causal, scale=scale, enable_gqa=True
    )


def eager_attention(q, k, v, mask=None, kv_lengths=None, *, is_causal, scale):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[2:], dtype=bool).tril(), -math.inf)
    return F.softmax(scores, -1, dtype=torch.float32).to(q.dtype) @ v


def aten_layer_norm(x, weight, bias, *, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def eager_layer_norm(x, weight, bias, *, eps):
    y = eager_rms_norm(x - x.mean(-1, keepdim=True), weight, eps=eps)
    return y if bias is None else y + bias


def aten_rms_norm(x, weight, *, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def eager_rms_norm(x, weight, *, eps):
    wide = x.float()
    y = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)
    return y if weight is None else weight * y


def register_with_backward(op, backend, forward, count, **declared):
    """`count` is the number of the forward's inputs that get a gradient."""

    def backward(*inputs, **params):
        used = {name: params[name] for name in ("eps", "is_causal", "scale") if name in params}
        return gradients(functools.partial(forward, **used), inputs[:count], inputs[-1])

    kernel(op, backend, **declared)(forward)
    kernel(f"{op}_backward", backend, **declared)(backward)


register_with_backward("attention", "aten", aten_attention, 3, where=PLAIN_ATTENTION)
register_with_backward("attention", "eager", eager_attention, 3, where=PLAIN_ATTENTION)
register_with_backward("layer_norm", "aten", aten_layer_norm, 3)
register_with_backward("layer_norm", "eager", eager_layer_norm, 3)
register_with_backward("rms_norm", "aten", aten_rms_norm, 2)
register_with_backward("rms_norm", "eager", eager_rms_norm, 2)

kernel("softmax", "aten")(lambda x, *, axis: F.softmax(x, axis))
kernel("gelu", "aten")(lambda x, *, approximate: F.gelu(x, approximate=approximate))
kernel("silu", "aten")(lambda x: F.silu(x))
kernel("silu", "eager")(lambda x: x * torch.sigmoid(x))
kernel("swiglu", "eager")(lambda gate, up: F.silu(gate) * up)
kernel("cumsum", "aten")(lambda x, *, dim: x.cumsum(dim))
kernel("logcumsumexp", "aten")(lambda x, *, dim: x.logcumsumexp(dim))
kernel("lgamma", "aten")(lambda x: x.lgamma())
kernel("sqrt", "aten")(lambda x: x.sqrt())
kernel("div", "aten")(lambda x, y: x / y)


@kernel("softmax", "eager", where="prod(dims) > 0")
def eager_softmax(x, *, axis):
    weights = (x - x.amax(axis, keepdim=True)).exp()
    return weights / weights.sum(axis, keepdim=True)


@kernel("softmax_backward", "eager")
def eager_softmax_backward(y, dy, *, axis):
    return y * (dy - (y * dy).sum(axis, keepdim=True))


@kernel("gelu", "eager")
def eager_gelu(x, *, approximate):
    if approximate == "tanh":
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))
    return x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))


@kernel("matmul", "aten")
def aten_matmul(a, b, c, *, is_trans_a, is_trans_b):
    return (a.mT if is_trans_a else a) @ (b.mT if is_trans_b else b)


@kernel("cross_entropy", "eager")
def eager_cross_entropy(logits, target, weight, *, reduction, ignore_index):
    log_p = F.log_softmax(logits, -1).float()
    weight = None if weight is None else weight.float()
    loss = F.nll_loss(log_p, target.long(), weight, ignore_index=ignore_index, reduction=reduction)
    return loss.to(logits.dtype)


# JAX


def xla(op, *static, **declared):
    return lambda function: kernel(op, "xla", **declared)(jax.jit(function, static_argnames=static))


xla("softmax", "axis")(lambda x, *, axis: jax.nn.softmax(x, axis))
xla("gelu", "approximate")(lambda x, *, approximate: jax.nn.gelu(x, approximate == "tanh"))
xla("silu")(lambda x: jax.nn.silu(x))
xla("swiglu")(lambda gate, up: jax.nn.silu(gate) * up)
xla("cumsum", "dim")(lambda x, *, dim: jnp.cumsum(x, dim, jnp.float32).astype(x.dtype))
xla("lgamma")(lambda x: jax.lax.lgamma(x))
xla("sqrt")(lambda x: jnp.sqrt(x))
xla("div")(lambda x, y: x / y)


@xla("log", "log_base")
def xla_log(x, *, log_base):
    return {"MLUOP_LOG_E": jnp.log, "MLUOP_LOG_2": jnp.log2, "MLUOP_LOG_10": jnp.log10}[log_base](x)


@xla("matmul", "is_trans_a", "is_trans_b")
def xla_matmul(a, b, c, *, is_trans_a, is_trans_b):
    return (a.mT if is_trans_a else a) @ (b.mT if is_trans_b else b)


@xla("layer_norm", "eps")
def xla_layer_norm(x, weight, bias, *, eps):
    wide = x.astype(jnp.float32)
    y = jax.nn.standardize(wide, variance=wide.var(-1, keepdims=True), epsilon=eps).astype(x.dtype)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@xla("rms_norm", "eps")
def xla_rms_norm(x, weight, *, eps):
    variance = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    y = x * jax.lax.rsqrt(variance + eps).astype(x.dtype)
    return y if weight is None else y * weight


@xla("attention", "is_causal", "scale", where=f"{PLAIN_ATTENTION} and D == Dv and F != 'float16'")
def xla_attention(q, k, v, mask, kv_lengths, *, is_causal, scale):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=is_causal).swapaxes(1, 2)


# ONNX Runtime


@functools.lru_cache(maxsize=8)
def session(node, dtypes, attributes):
    helper, names = onnx.helper, [f"x{i}" for i in range(len(dtypes))]
    types = [helper.np_dtype_to_tensor_dtype(dtype) for dtype in dtypes]
    graph = helper.make_graph(
        [helper.make_node(node, names, ["y"], **dict(attributes))],
        node,
        [helper.make_tensor_value_info(*pair, None) for pair in zip(names, types, strict=True)],
        [helper.make_tensor_value_info("y", types[0], None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def ort(node, *inputs, **attributes):
    inputs = [np.array(x, order="C") for x in inputs if x is not None]
    model = session(node, tuple(x.dtype for x in inputs), tuple(attributes.items()))
    return model.run(None, {f"x{i}": x for i, x in enumerate(inputs)})[0]


kernel("softmax", "ort")(lambda x, *, axis: ort("Softmax", x, axis=axis))
kernel("gelu", "ort")(lambda x, *, approximate: ort("Gelu", x, approximate=approximate))
kernel("silu", "ort")(lambda x: ort("Mul", x, ort("Sigmoid", x)))
kernel("cumsum", "ort")(lambda x, *, dim: ort("CumSum", x, np.int64(dim)))
kernel("sqrt", "ort")(lambda x: ort("Sqrt", x))
kernel("div", "ort")(lambda x, y: ort("Div", x, y))
kernel("log", "ort", params={"log_base": ["MLUOP_LOG_E"]})(lambda x: ort("Log", x))
kernel("matmul", "ort")(lambda a, b, c: ort("MatMul", a, b))


@kernel("layer_norm", "ort", where="weight.present")
def ort_layer_norm(x, weight, bias, *, eps):
    return ort("LayerNormalization", x, weight, bias, epsilon=eps)


@kernel("rms_norm", "ort", where="weight.present")
def ort_rms_norm(x, weight, *, eps):
    return ort("RMSNormalization", x, weight, epsilon=eps)


@kernel("attention", "ort", where=PLAIN_ATTENTION)
def ort_attention(q, k, v, mask, kv_lengths, *, is_causal, scale):
    return ort("Attention", q, k, v, is_causal=int(is_causal), scale=scale or q.shape[-1] ** -0.5)


# Emulations


def score_blocks(q, k, is_causal, scale):
    """Each block of keys, and its scores in float32."""
    for start in range(0, k.shape[2], BLOCK):
        keys = slice(start, start + BLOCK)
        scores = q.float() @ k[:, :, keys].float().mT * scale
        if is_causal:
            visible = torch.ones(scores.shape[2:], dtype=bool).tril(-start)
            scores = scores.masked_fill(~visible, -math.inf)
        yield keys, scores


def flash_forward(q, k, v, is_causal, scale):
    peak, total, y = torch.full((*q.shape[:3], 1), -math.inf), 0, 0
    for keys, scores in score_blocks(q, k, is_causal, scale):
        before, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
        weights, fade = (scores - peak).exp(), (before - peak).exp()
        total = total * fade + weights.sum(-1, keepdim=True)
        y = y * fade + weights.to(q.dtype).float() @ v[:, :, keys].float()
    return (y / total).to(q.dtype), peak + total.log()


@kernel("attention", "emulated", where=PLAIN_ATTENTION)
def flash_attention(q, k, v, mask, kv_lengths, *, is_causal, scale):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return flash_forward(q, k, v, is_causal, scale or q.shape[-1] ** -0.5)[0]


@kernel("attention_backward", "emulated", where=PLAIN_ATTENTION)
def flash_attention_backward(q, k, v, mask, kv_lengths, dy, *, is_causal, scale):
    groups, scale = (k.shape[1], q.shape[1] // k.shape[1]), scale or q.shape[-1] ** -0.5
    k, v = (x.repeat_interleave(groups[1], 1) for x in (k, v))
    y, log_total = flash_forward(q, k, v, is_causal, scale)
    delta = (dy.float() * y.float()).sum(-1, keepdim=True)
    dq, dk, dv = (torch.zeros(x.shape) for x in (q, k, v))
    for keys, scores in score_blocks(q, k, is_causal, scale):
        weights = (scores - log_total).exp()
        dscores = (weights * (dy.float() @ v[:, :, keys].float().mT - delta)).to(q.dtype).float()
        dv[:, :, keys] = weights.to(q.dtype).float().mT @ dy.float()
        dk[:, :, keys] = dscores.mT @ q.float() * scale
        dq += dscores @ k[:, :, keys].float() * scale
    return dq.to(q.dtype), *(x.unflatten(1, groups).sum(2).to(q.dtype) for x in (dk, dv))


@kernel("matmul", "emulated")
def split_k(a, b, c, *, is_trans_a, is_trans_b):
    """Each part's result is stored in the output's dtype, and the parts are added in float32."""
    a, b = a.mT if is_trans_a else a, b.mT if is_trans_b else b
    pairs = zip(a.tensor_split(SPLITS, -1), b.tensor_split(SPLITS, -2), strict=True)
    return sum((x.float() @ y.float()).to(a.dtype).float() for x, y in pairs).to(a.dtype)
