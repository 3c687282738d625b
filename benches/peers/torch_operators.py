"""kiln's operators in PyTorch, into a ready output wherever PyTorch takes one.

Each task takes kiln's arguments, and gives a call whose result is kiln's first. A backward task times only the
backward pass, with all that the forward one saved.
"""

import contextlib
import time

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_layers
from serve import operands

chosen_backend = contextlib.ExitStack()


def into(function, *args, **options):
    out = function(*args, **options)
    return lambda: function(*args, **options, out=out)


def first(call):
    return lambda: call()[0]


def attention(q, k, v, causal=False, mask=None, sinks=None, **expressions):
    if sinks is not None:
        return torch_layers.attention_with_sinks(q, k, v, sinks, causal)
    if expressions:
        # No other row needs PyTorch's compiler.
        from torch_flex import flex

        chosen_backend.close()
        return flex(q, k, v, causal, **expressions)
    # `is_causal` lines up the first query with the first key, and one query sees every key.
    causal = causal and q.shape[2] > 1

    def call():
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)

    def seconds(backend):
        times = []
        with sdpa_kernel(backend), contextlib.suppress(RuntimeError):
            for _ in range(5):
                start = time.perf_counter()
                call().flatten()[0].item()
                times.append(time.perf_counter() - start)
        return min(times, default=float("inf"))

    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    chosen_backend.close()
    chosen_backend.enter_context(sdpa_kernel(min(fused + [SDPBackend.MATH], key=seconds)))
    return call


def paged_attention(q, k_pages, v_pages, block_table, query_offsets, lengths):
    """PyTorch has no pages, so each sequence gets its keys in one piece beforehand. Each has one query."""
    tables = [(table[: -(-length // k_pages.shape[2])], length) for table, length in zip(block_table, lengths.tolist())]
    caches = [[pool[table].transpose(0, 1).flatten(1, 2)[None, :, :length] for pool in (k_pages, v_pages)] for table, length in tables]
    pairs = list(zip(q[:, None, :, None], caches))
    chosen_backend.close()
    return lambda: torch.cat([F.scaled_dot_product_attention(query, *cache, enable_gqa=True) for query, cache in pairs])


def copy(x, dtype):
    out = torch.empty_like(x, dtype={"f32": torch.float, "f16": torch.half, "bf16": torch.bfloat16}[dtype])
    return lambda: out.copy_(x)


def rope(x, cos, sin, positions):
    def call():
        c, s = cos[positions][:, None], sin[positions][:, None]
        a, b = x.chunk(2, -1)
        return torch.cat([a * c - b * s, b * c + a * s], -1)

    return call


def elementwise(function=None, expr=None, **tensors):
    if expr:
        assert expr == "a b mul c add sigmoid a mul", expr
        a, b, c = (tensors[name] for name in "abc")
        out = torch.empty_like(a)
        return lambda: torch.addcmul(c, a, b, out=out).sigmoid_().mul_(a)
    if function in ("mish", "hardswish"):
        return into(getattr(torch.ops.aten, function), *tensors.values())
    if function == "softplus":
        return into(F.softplus, *tensors.values())
    return into(F.gelu if function == "gelu" else getattr(torch, function), *tensors.values())


def norm(function):
    def task(x, weight, eps, residual=None):
        if residual is None:
            return lambda: function(x, weight.shape, weight, eps=eps)
        add = into(torch.add, x, residual)
        return lambda: function(add(), weight.shape, weight, eps=eps)

    return task


def image(function):
    """Lets a task on images take them with the channels last."""

    def task(x, channels_last=False, **arguments):
        if not channels_last:
            return function(x, **arguments)
        if "weight" in arguments:
            arguments["weight"] = arguments["weight"].contiguous(memory_format=torch.channels_last)
        call = function(x.permute(0, 3, 1, 2), **arguments)
        return lambda: call().permute(0, 2, 3, 1)

    return task


def pool(x, function, size, stride, padding, **options):
    return lambda: getattr(F, function)(x, size, stride, padding, **options)


def conv(x, function=None, **arguments):
    return lambda: getattr(F, function or f"conv{x.dim() - 2}d")(x, **arguments)


def linear(x, weight, bias=None, experts=None, packed=False):
    if experts is not None:
        return torch_layers.experts_linear(x, weight, experts)
    return lambda: F.linear(x, weight, bias)


def pad(x, widths, value, mode="constant"):
    return lambda: F.pad(x, sum(reversed(widths), []), mode, value if mode == "constant" else None)


def scatter_add(x, index, source, dim, function="scatter_add"):
    index = index.long() if function == "index_copy" else index
    return into(getattr(torch, function), x, dim, index, source)


def sort(x, dim, function=None, k=None):
    return first(into(torch.topk, x, k, dim) if k else into(torch.sort, x, dim=dim, stable=True))


def adamw(param, grad, m, v, step, **settings):
    steps = [torch.tensor(float(step), device=param.device)]

    def call():
        torch._fused_adamw_([param], [grad], [m], [v], [], steps, **settings, amsgrad=False, maximize=False)
        return param

    return call


def backward(forward, *leaves):
    """`forward` takes a task's arguments and gives its call. `leaves` name those that get gradients."""

    def task(grad, only=None, learning_mask=False, result=None, lse=None, **arguments):
        names = [name.removeprefix("grad_") for name in only] if only else leaves + ("mask",) * learning_mask
        with torch.inference_mode(False):
            arguments |= {name: value.clone() for name, value in arguments.items() if torch.is_tensor(value)}
            wanted, grad = [arguments[name].requires_grad_() for name in names if name in arguments], grad.clone()
            result = forward(**arguments)()
        return lambda: torch.autograd.grad(result, wanted, grad, retain_graph=True)[0]

    return task


TASKS = {
    "adamw": adamw,
    "add": lambda a, b: into(torch.add, a, b),
    "argmax": lambda x, dim: into(torch.argmax, x, dim),
    "attention": attention,
    "batch_norm": lambda x, weight, bias, eps: lambda: F.batch_norm(x, None, None, weight, bias, True, eps=eps),
    "concat": lambda dim, **parts: into(torch.cat, list(parts.values()), dim),
    "conv": image(conv),
    "copy": copy,
    "cross_entropy": lambda logits, target: lambda: F.cross_entropy(logits, target, reduction="none"),
    "cumprod": lambda x, dim: into(torch.cumprod, x, dim),
    "cumsum": lambda x, dim: into(torch.cumsum, x, dim),
    "flip": lambda x, dim: lambda: x.flip(dim),
    "gather": lambda x, dim, index: into(torch.gather, x, dim, index),
    "grid_sample": lambda x, grid: lambda: F.grid_sample(x, grid, align_corners=False),
    "group_norm": lambda x, groups, **arguments: lambda: F.group_norm(x, groups, **arguments),
    "index_select": lambda x, dim, index: into(torch.index_select, x, dim, index),
    "interpolate": image(torch_layers.interpolate),
    "layer_norm": norm(F.layer_norm),
    "linear": lambda x, weight, packed=False, experts=None: (
        into(torch.matmul, x, weight.T) if experts is None else linear(x, weight, experts=experts)
    ),
    "linear_cross_entropy": torch_layers.linear_cross_entropy,
    "linear_cross_entropy_backward": torch_layers.linear_cross_entropy_backward,
    "linear_scan": torch_layers.linear_scan,
    "map": elementwise,
    "matmul": lambda **arguments: into(torch.matmul, *operands(**arguments)),
    "pad": pad,
    "paged_attention": paged_attention,
    "pool": image(pool),
    "ragged_attention": torch_layers.ragged_attention,
    "reduce": lambda x, function, dim: into(getattr(torch, function), x, dim),
    "rms_norm": norm(F.rms_norm),
    "rope": rope,
    "scatter": lambda function="scatter", **arguments: scatter_add(function=function, **arguments),
    "scatter_add": scatter_add,
    "softmax": lambda x, dim, function="softmax": into(getattr(torch, function), x, dim),
    "sort": sort,
    "swiglu": lambda gate, up: lambda: F.silu(gate).mul_(up),
}
TASKS |= {
    f"{name}_backward": backward(TASKS[name], "x", "logits", "q", "k", "v", "weight", "bias", "grid", "a", "b")
    for name in ("attention", "batch_norm", "conv", "cross_entropy", "grid_sample", "group_norm", "interpolate")
    + ("layer_norm", "linear_scan", "pad", "pool", "ragged_attention", "rms_norm")
}
TASKS |= {
    "linear_backward": backward(linear, "x", "weight", "bias"),
    "map_backward": backward(lambda a, b, function: lambda: getattr(torch, function.removesuffix("_backward"))(a, b), "a", "b"),
    "scatter_backward": backward(lambda x, index, source, dim: lambda: x.scatter(dim, index, source), "x", "source"),
    "softmax_backward": backward(lambda x, dim: lambda: x.softmax(dim), "x"),
    "swiglu_backward": backward(lambda gate, up: lambda: F.silu(gate) * up, "gate", "up"),
    "unary_backward": backward(lambda x, function: lambda: getattr(F, function.removesuffix("_backward"))(x), "x"),
}
