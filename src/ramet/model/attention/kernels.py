"""Attention over one block of keys. It returns the log-sum-exp too, by which blocks are merged.

Shapes: query [B, H, Q, D], key and value [B, H_kv, K, D], bias broadcast to [B, H, Q, K], lse [B, H, Q].
`causal` aligns the first query with the first key. A CPU has a fused kernel; the plain one runs anywhere.
"""

import torch
from torch import Tensor

HIDDEN = -1e30
"""The bias of a hidden key. It is finite, so that a query that sees no key of a block gives no NaN."""


def mask_to_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, HIDDEN)


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    if has_fused_kernel(key, value):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, causal, attn_mask=bias, scale=scale
        )
    scores = _scores(query, key, bias, causal, scale)
    return scores.softmax(-1).to(value.dtype) @ _per_query_head(value, query), scores.logsumexp(-1)


def attend_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """This block's part of the gradients, given `out` and `lse` over *all* the keys that the queries see."""
    # For the fused kernel too, which gives each thread whole key heads: of those there may be only a few.
    key_heads, key, value = key.shape[1], _per_query_head(key, query), _per_query_head(value, query)
    if has_fused_kernel(key, value):
        grad_query, grad_key, grad_value = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, query, key, value, out, lse, 0.0, causal, attn_mask=bias, scale=scale
        )
    else:
        probs = (_scores(query, key, bias, causal, scale) - lse[..., None]).exp_()
        grad_probs = (grad @ value.mT).float()
        grad_scores = (probs * (grad_probs - (grad.float() * out).sum(-1, keepdim=True)) * scale).to(query.dtype)
        grad_query, grad_key, grad_value = grad_scores @ key, grad_scores.mT @ query, probs.to(grad.dtype).mT @ grad
    return grad_query, grad_key.unflatten(1, (key_heads, -1)).sum(2), grad_value.unflatten(1, (key_heads, -1)).sum(2)


def has_fused_kernel(key: Tensor, value: Tensor) -> bool:
    return key.device.type == "cpu" and key.shape[-1] == value.shape[-1]


def _per_query_head(states: Tensor, query: Tensor) -> Tensor:
    fold = query.shape[1] // states.shape[1]
    return states.repeat_interleave(fold, dim=1) if fold > 1 else states


def _scores(query: Tensor, key: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor:
    with torch.autocast(query.device.type, enabled=False):  # in bf16, a score of 500 would be off by 2
        scores = query.float() @ _per_query_head(key.float(), query).mT * scale
    if causal:
        bias = torch.full(scores.shape[-2:], HIDDEN, device=scores.device).triu(1)
    return scores if bias is None else scores + bias
