"""Tiny models built from configs, and made-up rows, for tests that must be quick and offline."""

from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from fedpriv.data.rows import Rows

SPECIAL_TOKENS = ["[PAD]", "[CLS]", "[SEP]"]
VOCABULARY = len(SPECIAL_TOKENS) + 256
POSITIONS = 130

_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": POSITIONS,
}
_SETTINGS = {
    "bert": _SIZES,
    "roberta": _SIZES,
    "xlm-roberta": _SIZES,
    "albert": {**_SIZES, "embedding_size": 8, "num_hidden_layers": 3},
    "distilbert": {
        "dim": 16,
        "hidden_dim": 32,
        "n_layers": 2,
        "n_heads": 2,
        "max_position_embeddings": POSITIONS,
    },
    "modernbert": {**_SIZES, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": POSITIONS},
    "llama": {**_SIZES, "num_key_value_heads": 1},
    "mistral": {**_SIZES, "num_key_value_heads": 1, "sliding_window": 4},
    "qwen2": {**_SIZES, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3": {**_SIZES, "num_key_value_heads": 1, "head_dim": 8},
    # The rest are not packed.
    "electra": {**_SIZES, "embedding_size": 8},
    "mpnet": _SIZES,
    "convbert": {**_SIZES, "embedding_size": 16},
    "gpt_neox": _SIZES,
    "gemma": {**_SIZES, "num_key_value_heads": 1, "head_dim": 8},
    "opt": {**_SIZES, "ffn_dim": 32, "word_embed_proj_dim": 16},
}
DECODERS = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gpt_neox", "gemma", "opt")


def tiny_config(architecture="bert", **overrides):
    settings = {**_COMMON, **_SETTINGS[architecture], **overrides}
    return transformers.AutoConfig.for_model(architecture, **settings)


def tiny_model(architecture="bert", task="classification", *, seed=0, **overrides):
    """`task` is "classification", "causal-lm", or None for the model without a head."""
    kind = {
        "classification": transformers.AutoModelForSequenceClassification,
        "causal-lm": transformers.AutoModelForCausalLM,
        None: transformers.AutoModel,
    }[task]
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        # Wider than the usual 0.02, so that outputs depend visibly on the input.
        return kind.from_config(
            tiny_config(architecture, **{"initializer_range": 0.2, **overrides})
        )


def tiny_tokenizer(architecture="bert"):
    """One token a byte, so that any text can be written with it."""
    words = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if architecture not in DECODERS:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        bos_token="[CLS]",
        eos_token="[SEP]",
        model_max_length=POSITIONS - 2,
        model_input_names=["input_ids", "attention_mask"],
    )


def save_tiny(folder, architecture="bert", **overrides):
    """A folder to use as `model.name`: an encoder with no head, or a causal language model."""
    task = "causal-lm" if architecture in DECODERS else None
    tiny_model(architecture, task, **overrides).save_pretrained(folder)
    tiny_tokenizer(architecture).save_pretrained(folder)
    return Path(folder)


def random_rows(count, *, classes=2, shortest=2, longest=12, units=None, seed=0):
    """Rows of random tokens and lengths. With `classes=None` they have no labels."""
    generator = np.random.default_rng(seed)
    lengths = generator.integers(shortest, longest + 1, count)
    sequences = [generator.integers(len(SPECIAL_TOKENS), VOCABULARY, n) for n in lengths]
    labels = None if classes is None else generator.integers(0, classes, count)
    return Rows.of(sequences, labels, units)
