"""Continuing prompts with a causal language model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedpriv.errors import FedprivError
from fedpriv.training.backbone import Backbone
from fedpriv.training.pretrained import quietly

_PROMPTS_AT_ONCE = 16


def continuations(
    backbone: Backbone,
    tokenizer: Any,
    prompts: Sequence[str],
    max_new_tokens: int,
    temperature: float,
    seed: int,
) -> list[str]:
    """A prompt that leaves no room for the new tokens loses its beginning."""
    room = backbone.longest - max_new_tokens
    if not (max_new_tokens >= 1 and room >= 1):
        raise FedprivError(
            f"This model can add 1 to {backbone.longest - 1} tokens, not {max_new_tokens}."
        )
    if not 0 <= temperature < np.inf:
        raise FedprivError(f"The temperature must be zero or more, not {temperature}.")
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    pad = backbone.pad if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    sampling = {"temperature": temperature} if temperature else {}
    texts = []
    with quietly(), backbone.seeded(seed):
        for first in range(0, len(prompts), _PROMPTS_AT_ONCE):
            encoded = tokenizer(list(prompts[first : first + _PROMPTS_AT_ONCE]))["input_ids"]
            rows = [ids[-room:] or [start or 0] for ids in encoded]
            width = max(map(len, rows))
            ids = [[pad] * (width - len(row)) + row for row in rows]
            real = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
            written = backbone.model.eval().generate(
                torch.tensor(ids, device=backbone.device),
                attention_mask=torch.tensor(real, device=backbone.device),
                max_new_tokens=max_new_tokens,
                do_sample=bool(temperature),
                pad_token_id=pad,
                **sampling,
            )
            # Decoded alone, a continuation would lose its leading space under some tokenizers.
            for row, new in zip(rows, written[:, width:].tolist(), strict=True):
                before, whole = tokenizer.batch_decode([row, row + new], skip_special_tokens=True)
                texts.append(whole[len(before) :])
    return texts
