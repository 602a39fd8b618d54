"""Attention over rows that lie end to end: a token sees only the tokens of its own row."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from fedpriv.training.gradients.segments import Bucket
from fedpriv.training.gradients.tape import Tape

PACKED = "fedpriv_packed"


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tape: Tape,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width) and gives (1, tokens, heads, width), as transformers does."""
    rows, causal = tape.tokens, bool(module.is_causal)
    assert rows is not None
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if key.shape[1] != query.shape[1]:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    windows = None
    if dropout and tape.masks is not None:
        windows = rows.split(tape.masks.draw(rows.total, query.shape[1]))
    results = []
    for i, parts in enumerate(zip(*map(rows.split, (query, key, value)), strict=True)):
        bucket, (q, k, v) = rows.buckets[i], (part.transpose(1, 2) for part in parts)
        window = sliding_window if (sliding_window or bucket.width) < bucket.width else None
        if windows is None or tape.masks is None:
            # Padding comes last, where a causal mask already hides it.
            allowed = None if causal and not window else _allowed(bucket, causal, window)
            mixed = functional.scaled_dot_product_attention(
                q, k, v, allowed, scale=scaling, is_causal=causal and allowed is None
            )
        else:
            scores = (q * scaling) @ k.mT
            if (allowed := _allowed(bucket, causal, window)) is not None:
                scores += scores.new_zeros(allowed.shape).masked_fill_(~allowed, -torch.inf)
            weights = scores.softmax(-1)
            mixed = tape.masks.apply(weights, windows[i].transpose(1, 2), dropout) @ v
        results.append(mixed.transpose(1, 2))
    return rows.join(results)[None], None


def _allowed(bucket: Bucket, causal: bool, window: int | None) -> Tensor | None:
    """Which keys each query may see, or None if it may see all."""
    real = None if causal or bucket.real is None else bucket.real[:, None, None]
    if not causal and not window:
        return real
    steps = torch.arange(bucket.width, device=bucket.members.device)
    distance = steps[:, None] - steps
    allowed = distance.abs() < (window or bucket.width)
    if causal:
        return allowed & (distance >= 0)
    # Padding far from the row's end would see nothing at all, which softmax turns into NaN.
    return allowed if real is None else allowed & (real | (distance == 0))


def first_token_attention(block: Any, hidden: Tensor, *_: Any, tape: Tape, **__: Any) -> Any:
    """BERT's attention block for the rows' first tokens alone: all that a classifier reads."""
    rows, attention = tape.tokens, block.self
    assert rows is not None
    first = hidden.index_select(1, rows.tensor(rows.starts))
    shape = (-1, attention.num_attention_heads, attention.attention_head_size)
    query = attention.query(first).view(shape) * attention.scaling
    key, value = attention.key(hidden).view(shape), attention.value(hidden).view(shape)
    scores = (rows.spread(query) * key).sum(-1)
    index = rows.index[:, None].expand_as(scores)
    highest = scores.new_full(query.shape[:2], -torch.inf)
    weights = (
        scores - rows.spread(highest.scatter_reduce(0, index, scores.detach(), "amax"))
    ).exp()
    totals = rows.sum(weights)
    weights = attention.dropout(weights)
    mixed = rows.sum(weights[..., None] * value) / totals[..., None]
    return block.output(mixed.view(first.shape), first), None


AttentionInterface.register(PACKED, packed_attention)
