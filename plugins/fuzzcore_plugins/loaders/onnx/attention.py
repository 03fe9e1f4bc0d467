"""The converter for the Attention operator."""

import math

import torch
from torch import Tensor, nn

from fuzzcore_plugins.loaders.onnx.arithmetic import refuse_half
from fuzzcore_plugins.loaders.onnx.node import Function, Node, torch_type


def attention(node: Node) -> Function:
    """Convert an Attention. It returns the result, all keys, all values and the scores."""
    query_heads, key_heads = node.attribute("q_num_heads"), node.attribute("kv_num_heads")
    scale, cap = node.attribute("scale"), node.attribute("softcap", 0.0)
    left, right = node.attribute("left_window_size", -1), node.attribute("right_window_size", -1)
    if node.attribute("is_causal", 0):
        right = 0
    precision = node.attribute("softmax_precision")
    softmax_type = torch_type(precision) if precision else None
    shown_stage = node.attribute("qk_matmul_output_mode", 0)
    returns_tuple = node.returns_tuple = node.outputs > 1

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        past_key: Tensor | None,
        past_value: Tensor | None,
        key_counts: Tensor | None,
    ) -> Tensor | tuple[Tensor, ...]:
        has_merged_heads = refuse_half(query).ndim == 3
        if has_merged_heads:
            query = query.unflatten(2, (query_heads, -1)).transpose(1, 2)
            key, value = (x.unflatten(2, (key_heads, -1)).transpose(1, 2) for x in (key, value))
        past = 0
        if past_key is not None and past_value is not None:
            past = past_key.shape[2]
            key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
        # ONNX scales both factors, so that their product overflows later.
        root = math.sqrt(query.shape[3] ** -0.5 if scale is None else abs(scale))
        signed_root = math.copysign(root, scale or 1)
        products = (query * signed_root) @ _for_each_head(key * root, query).transpose(2, 3)
        capped = (products / cap).tanh() * cap if cap > 0 else products
        bias = _bias(capped, mask, past, key_counts, left, right)
        scores = capped if bias is None else capped + bias
        weights = _softmax(scores, bias, softmax_type)
        # `verify` refuses `einsum`. It would take constant weights as free of rounding.
        result = torch.einsum("rhqk,rhkf->rhqf", weights, _for_each_head(value, query))
        if has_merged_heads:
            result = result.transpose(1, 2).flatten(2)
        if not returns_tuple:
            return result
        return result, key, value, (products, capped, scores, weights)[shown_stage]

    return node.with_gaps(attend, 7)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Repeat the keys or the values for the heads of the query that share them."""
    group = query.shape[1] // x.shape[1]
    return x if group == 1 else x.repeat_interleave(group, 1)


def _bias(
    scores: Tensor, mask: Tensor | None, past: int, key_counts: Tensor | None, left: int, right: int
) -> Tensor | None:
    """Return what to add to `[rows, heads, queries, keys]` scores, or None if all keys count.

    A query sees `left` keys before its own position and `right` keys after it, or all if -1.
    `past` keys precede the first query, unless `key_counts` gives each row's number of real keys.
    """
    queries, keys = scores.shape[2:]
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = scores.new_zeros(mask.shape).masked_fill(~mask, -math.inf)
        if mask.shape[-1] < keys:
            mask = nn.functional.pad(mask, (0, keys - mask.shape[-1]), value=-math.inf)
        mask = mask.to(scores.dtype)
    if key_counts is None and left < 0 and right < 0:
        return mask
    columns = torch.arange(keys, device=scores.device)
    ends = past + queries if key_counts is None else key_counts.view(-1, 1, 1, 1)
    ahead = columns - (torch.arange(-queries, 0, device=scores.device)[:, None] + ends)
    is_hidden = columns >= (keys if key_counts is None else ends)
    if left >= 0:
        is_hidden = is_hidden | (ahead < -left)
    if right >= 0:
        is_hidden = is_hidden | (ahead > right)
    return torch.where(is_hidden, -math.inf, scores.new_zeros(()) if mask is None else mask)


def _softmax(scores: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """Return the weights of the keys. A query whose bias hides every key gets zeros."""
    if bias is None:
        return scores.softmax(-1, dtype=dtype).to(scores.dtype)
    # Such scores are replaced first, since their softmax would make the gradients NaN.
    sees_nothing = bias.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1, dtype=dtype)
    return weights.masked_fill(sees_nothing, 0).to(scores.dtype)
