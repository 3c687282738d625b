"""The layers of PyTorch that take more than one call to match an operator of kiln's.

Each task takes kiln's arguments, and gives a call whose result is kiln's first.
"""

import ctypes
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

Call = Callable[[], Tensor]

# The most logits whose memory a peer keeps between calls. The holes of larger ones would exhaust the machine.
MOST_KEPT_LOGITS = 1 << 28

SELECTIVE_SCAN = "dt rate mul exp dt x mul gain mul"


def experts_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Call:
    """Sorts the tokens by expert, and runs a linear layer for each."""

    def call() -> Tensor:
        chosen = experts.flatten()
        order = chosen.argsort()
        groups = x[order // experts.shape[1], 0].split(chosen.bincount(minlength=len(weight)).tolist())
        results = torch.cat([F.linear(rows, own) for rows, own in zip(groups, weight, strict=True) if len(rows)])
        return torch.empty_like(results).index_copy_(0, order, results).unflatten(0, experts.shape)

    return call


def ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, query_offsets: Tensor, key_offsets: Tensor, causal: bool = False
) -> Call:
    """One fused call for each sequence, which is faster on a CPU than nested tensors or padding."""
    lengths = [[end - start for start, end in pairwise(own.tolist())] for own in (query_offsets, key_offsets)]

    def call() -> Tensor:
        parts = [own.transpose(0, 1)[None].split(lengths[min(at, 1)], 2) for at, own in enumerate((q, k, v))]
        sequences = zip(*parts, strict=True)
        results = [F.scaled_dot_product_attention(*own, is_causal=causal, enable_gqa=True) for own in sequences]
        return torch.cat([result[0].transpose(0, 1) for result in results])

    return call


def attention_with_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, causal: bool) -> Call:
    """The fused kernel, whose result is then scaled by its log-sum-exp."""
    if not q.is_cpu:
        raise NotImplementedError("the peer has sinks only on a CPU")

    def call() -> Tensor:
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=causal)
        return out.mul_((lse - sinks[:, None]).sigmoid_()[..., None])

    return call


def linear_scan(dim: int, expr: str | None = None, **tensors: Tensor) -> Call:
    """A step at a time, as transformers runs Mamba on a CPU."""
    if expr not in (None, SELECTIVE_SCAN):
        raise NotImplementedError("the peer has no translation of this expression")

    def call() -> Tensor:
        if expr:
            a, b = (tensors["dt"] * tensors["rate"]).exp_(), tensors["dt"] * tensors["x"] * tensors["gain"]
        else:
            a, b = tensors["a"], tensors["b"]
        steps = list(zip(a.unbind(dim), b.unbind(dim), strict=True))
        states = [steps[0][1]]
        for factor, term in steps[1:]:
            states.append(torch.addcmul(term, factor, states[-1]))
        return torch.stack(states, dim)

    return call


def interpolate(x: Tensor, size: list[int], mode: str, antialias: bool = False) -> Call:
    return lambda: F.interpolate(x, size, mode=mode, antialias=antialias)


def linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Call:
    return lambda: F.cross_entropy(F.linear(x, weight), target, reduction="none")


def linear_cross_entropy_backward(x: Tensor, weight: Tensor, target: Tensor, grad: Tensor) -> Call:
    """Both passes, since kiln's one call gives the losses too."""
    with torch.inference_mode(False):
        leaves = [x.clone().requires_grad_(), weight.clone().requires_grad_()]
        target, grad = target.clone(), grad.clone()

    def call() -> Tensor:
        if len(x) * len(weight) > MOST_KEPT_LOGITS:
            ctypes.CDLL(None).malloc_trim(0)
        with torch.inference_mode(False):
            return torch.autograd.grad(linear_cross_entropy(leaves[0], leaves[1], target)(), leaves, grad)[0]

    return call
