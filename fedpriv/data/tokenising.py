"""From texts to rows of tokens."""

from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.data.rows import Indices, Rows
from fedpriv.errors import FedprivError

_TEXTS_AT_ONCE = 4096
_STAND_IN_TEXTS = (
    "These words are made up and belong to nobody.",
    "A short line.",
    "The job is tried on rows like this one before it sees any real ones.",
    "Nothing here is a secret, so a fault on it can be shown in full.",
)


def load_tokenizer(name: str) -> Any:
    """One that is cached loads with no call to the Hub."""
    from huggingface_hub import try_to_load_from_cache
    from transformers import AutoTokenizer

    try:
        cached = Path(name).is_dir() or any(
            isinstance(try_to_load_from_cache(name, file), str)
            for file in ("tokenizer.json", "vocab.txt")
        )
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False, local_files_only=cached)
    except (OSError, ValueError) as error:
        raise FedprivError(
            f'Cannot load the tokenizer of "{name}". model.name must be a folder, or the id of a '
            f"model on the Hub that this machine can reach or has cached. {error}"
        ) from error


def tokenise(
    tokenizer: Any,
    texts: Sequence[str],
    max_length: int,
    labels: Indices | None = None,
    units: Indices | None = None,
) -> tuple[Rows, float]:
    """The rows, with "" as a blank, and the share of the texts that were cut."""
    fewest, most = tokenizer.num_special_tokens_to_add() + 1, tokenizer.model_max_length
    if not fewest <= max_length <= most:
        limit = f"at least {fewest}" if max_length < fewest else f"at most {most}"
        raise FedprivError(f"data.max_length is {max_length}, but this model needs {limit}.")
    sequences: list[Sequence[int]] = []
    cut = 0
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        some = list(texts[start : start + _TEXTS_AT_ONCE])
        encoded = tokenizer(
            some,
            truncation=True,
            max_length=max_length,
            return_attention_mask=False,
            return_token_type_ids=False,
        )
        tokens = encoded["input_ids"]
        # As lists of Python numbers, a large file's tokens would take nine times the memory.
        sequences += (
            array("i", ids if text else ()) for text, ids in zip(some, tokens, strict=True)
        )
        full = [row for row, ids in enumerate(tokens) if len(ids) == max_length]
        cut += sum(not encoded.is_fast or bool(encoded[row].overflowing) for row in full)
    return Rows.of(sequences, labels, units), cut / max(len(texts), 1)


def cut_note(share: float, max_length: int) -> list[str]:
    """The share is rounded, since terminals get logged and it is a fact about private rows."""
    if share == 0:
        return []
    amount = f"about {5 * round(20 * share)}%" if share >= 0.05 else "under 5%"
    return [f"data.max_length = {max_length} tokens cuts off the end of {amount} of the texts."]


def stand_in_rows(model_name: str, labels: Sequence[str], max_length: int = 16) -> Rows:
    """A few public rows, to try a job on before it sees private ones."""
    numbers = np.arange(len(_STAND_IN_TEXTS)) % len(labels) if labels else None
    return tokenise(load_tokenizer(model_name), _STAND_IN_TEXTS, max_length, numbers)[0]
