"""PyTorch's operators on the device that the command line names, into a ready output wherever PyTorch takes one."""

import contextlib
import sys
import time

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from serve import serve

DEVICE = sys.argv[1]
finish = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
chosen_backend = contextlib.ExitStack()


def into(function, *args):
    out = function(*args)
    return lambda: function(*args, out=out)


def attention(q, k, v, causal):
    # `is_causal` lines up the first query with the first key, and one query sees every key.
    causal = causal and q.shape[2] > 1

    def call():
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    def seconds(backend):
        times = []
        with sdpa_kernel(backend), contextlib.suppress(RuntimeError):
            for _ in range(5):
                start = time.perf_counter()
                call()
                finish()
                times.append(time.perf_counter() - start)
        return min(times, default=float("inf"))

    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    chosen_backend.close()
    chosen_backend.enter_context(sdpa_kernel(min(fused, key=seconds)))
    return call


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


def tensor(array, stored):
    # The CPU's rows keep bf16 weights widened, as OpenBLAS must.
    dtype = torch.bfloat16 if stored == "BF16" and DEVICE == "cuda" else None
    return torch.from_numpy(array).to(DEVICE, dtype)


hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else torch.backends.cpu.get_cpu_capability()
with torch.inference_mode():
    description = f"{torch.__version__} for {hardware}, eager, {torch.get_num_threads()} threads"
    serve(description, TASKS, lambda result: result.double().cpu().numpy(), tensor, finish)
