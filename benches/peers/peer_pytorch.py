"""PyTorch's operators on the CPU, into a ready output wherever PyTorch takes one."""

import numpy as np
import torch
import torch.nn.functional as F

from serve import serve


def into(function, *args):
    out = function(*args)
    return lambda: function(*args, out=out)


def attention(q, k, v, causal):
    # `is_causal` lines up the first query with the first key, and one query sees every key.
    causal = causal and q.shape[2] > 1
    return lambda: F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def copy(x, dtype):
    out = torch.empty_like(x, dtype={"f32": torch.float, "f16": torch.half, "bf16": torch.bfloat16}[dtype])
    return lambda: out.copy_(x)


def rope(x, cos, sin, positions):
    def call():
        c, s = cos[positions][:, None], sin[positions][:, None]
        a, b = x.chunk(2, -1)
        return torch.cat([a * c - b * s, b * c + a * s], -1)

    return call


TASKS = {
    "add": lambda a, b: into(torch.add, a, b),
    "argmax": lambda x, dim: into(torch.argmax, x, dim),
    "attention": attention,
    "copy": copy,
    "index_select": lambda x, dim, index: into(torch.index_select, x, dim, index),
    "linear": lambda x, weight, packed=False: into(torch.matmul, x, weight.T),
    "matmul": lambda a, b: into(torch.matmul, a, b),
    "rms_norm": lambda x, weight, eps: lambda: F.rms_norm(x, weight.shape, weight, eps),
    "rope": rope,
    "softmax": lambda x, dim: into(torch.softmax, x, dim),
    "swiglu": lambda gate, up: lambda: F.silu(gate).mul_(up),
}


def on_tensors(task):
    def tensor(value):
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else value

    return lambda **args: task(**{name: tensor(value) for name, value in args.items()})


capability = torch.backends.cpu.get_cpu_capability()
with torch.inference_mode():
    serve(
        f"{torch.__version__} for {capability}, eager, {torch.get_num_threads()} threads",
        {op: on_tensors(task) for op, task in TASKS.items()},
        lambda result: result.double().numpy(),
    )
