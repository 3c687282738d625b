"""Attention with expressions, as PyTorch's compiled FlexAttention. Its mask of blocks is made beforehand."""

from collections.abc import Callable

import torch
import torch._inductor.config
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

ALIBI = "score head slopes@ key position sub mul 0.01 mul add"
SAME_DOCUMENT = "query documents@ key documents@ eq"

# With conda-forge's build, Inductor's probe of the vector instructions lacks SLEEF, and so finds none.
torch._inductor.config.cpp.vec_isa_ok = True


def flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    score_mod: str | None = None,
    mask_mod: str | None = None,
    **tables: Tensor,
) -> Callable[[], Tensor]:
    if (score_mod, mask_mod, causal) not in [(ALIBI, None, True), (None, SAME_DOCUMENT, False)]:
        raise NotImplementedError("the peer has no translation of these expressions")
    if q.is_cpu and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        raise NotImplementedError("on a CPU, FlexAttention needs AVX2")

    def alibi(score: Tensor, _batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + tables["slopes"][head] * (key - query) * 0.01

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query if causal else tables["documents"][query] == tables["documents"][key]

    blocks = create_block_mask(sees, None, None, q.shape[2], k.shape[2], q.device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, alibi if score_mod else None, blocks)
