"""Attention of some queries to one block of keys, forward and backward.

The forward pass also returns each query's log-sum-exp (`lse`) of the attention scores. With it, the results for several
blocks of keys can be merged exactly. The trainer's forest attention and the sampler's cached attention both do so.
On a CPU this uses PyTorch's fused flash-attention kernel. Elsewhere it uses plain tensor operations.

Shapes: query [B, H, Q, D], key and value [B, H_kv, K, D], lse [B, H, Q]. A bias broadcasts to [B, H, Q, K].
"""

import torch
from torch import Tensor

MASKED_BIAS = -1e30
"""The bias of a key that a query may not see. It is finite, so a query that sees no key of a block gives no NaN."""


def mask_to_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a boolean mask into a bias that is added to the attention scores."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, MASKED_BIAS)


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the attention output and its log-sum-exp. A causal mask aligns the first query with the first key."""
    if has_fused_kernel(key, value):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, causal, attn_mask=bias, scale=scale
        )
    scores = _attention_scores(query, key, bias, causal, scale)
    out = scores.softmax(-1).to(value.dtype) @ _repeat_kv(value, query)
    return out, scores.logsumexp(-1)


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
    """Return this block's contribution to the gradients of query, key and value.

    `out` and `lse` must be the merged results over *all* the keys that the queries see, not only this block's.
    """
    kv_heads = key.shape[1]
    # The fused kernel gives each thread whole key-value heads, so repeating them keeps all the threads busy.
    key = _repeat_kv(key, query)
    value = _repeat_kv(value, query)
    if has_fused_kernel(key, value):
        grad_query, grad_key, grad_value = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, query, key, value, out, lse, 0.0, causal, attn_mask=bias, scale=scale
        )
    else:
        probs = (_attention_scores(query, key, bias, causal, scale) - lse[..., None]).exp_()
        grad_probs = (grad @ value.mT).float()
        mean_grad_probs = (grad.float() * out).sum(-1, keepdim=True)
        grad_scores = (probs * (grad_probs - mean_grad_probs) * scale).to(query.dtype)
        grad_query = grad_scores @ key
        grad_key = grad_scores.mT @ query
        grad_value = probs.to(grad.dtype).mT @ grad
    # Each key-value head gets the sum of the gradients of its repeats.
    grad_key = grad_key.unflatten(1, (kv_heads, -1)).sum(2)
    grad_value = grad_value.unflatten(1, (kv_heads, -1)).sum(2)
    return grad_query, grad_key, grad_value


def has_fused_kernel(key: Tensor, value: Tensor) -> bool:
    """Return whether PyTorch's flash-attention kernel for CPUs takes these tensors."""
    return key.device.type == "cpu" and key.shape[-1] == value.shape[-1]


def _repeat_kv(states: Tensor, query: Tensor) -> Tensor:
    """Repeat the heads of keys or values so that there is one for each query head."""
    group_size = query.shape[1] // states.shape[1]
    return states.repeat_interleave(group_size, dim=1) if group_size > 1 else states


def _attention_scores(query: Tensor, key: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor:
    """Return the masked scores in fp32. In bf16, a score of 500 would be off by 2."""
    with torch.autocast(query.device.type, enabled=False):
        scores = query.float() @ _repeat_kv(key.float(), query).mT * scale
    if causal:
        bias = torch.full(scores.shape[-2:], MASKED_BIAS, device=scores.device).triu(1)
    return scores if bias is None else scores + bias
