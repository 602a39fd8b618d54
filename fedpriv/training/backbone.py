"""Runs a transformer on a microbatch: with the rows packed end to end if it is listed, else padded.

A stock model would let packed rows attend to each other, and then no row's gradient would be its
own. So an architecture is listed here only with a test that its rows stay apart.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fedpriv.data.rows import Rows
from fedpriv.errors import FedprivError
from fedpriv.training.attention import PACKED, first_token_attention
from fedpriv.training.batches import Batch, Prepared
from fedpriv.training.gradients.segments import Indices, Segments

# For each encoder, the part of the base model after which only one vector a row is needed.
ENCODERS = {
    "albert": "encoder",
    "bert": "encoder",
    "distilbert": "transformer",
    "modernbert": "",
    "roberta": "encoder",
    "xlm-roberta": "encoder",
}
DECODERS = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
_POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
_BERT_LAYERS = ("bert", "roberta", "xlm-roberta")

# The activations that a microbatch may keep for its backward pass.
_CPU_BYTES, _GPU_SHARE = 256 << 20, 0.1


class Backbone:
    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.config, self.device = model, model.config, device
        if getattr(self.config, "is_encoder_decoder", False):
            raise FedprivError(
                f"model.name is an encoder-decoder model ({self.config.model_type}), which fedpriv "
                "does not train. Name an encoder such as BERT, or a decoder such as GPT-2."
            )
        self.kind: str = self.config.model_type
        self.packs = self.kind in (*ENCODERS, *DECODERS) and not (
            getattr(self.config, "chunk_size_feed_forward", 0)
            or (self.kind in ENCODERS and getattr(self.config, "is_decoder", False))
        )
        self.pad: int = getattr(self.config, "pad_token_id", None) or 0
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]

    @property
    def longest(self) -> int:
        """The most tokens that a row may have."""
        limit: int = getattr(self.config, "max_position_embeddings", None) or 1 << 20
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this, the longest row would switch the position encoding for its whole batch.
            limit = rope["original_max_position_embeddings"]
        return limit - (self.pad + 1) * (self.kind in _POSITIONS_AFTER_PADDING)

    def readable(self, rows: Rows, shortest: int = 1) -> Prepared:
        limits = {"vocabulary": self.vocabulary, "longest": self.longest}
        return Prepared.of_tokens(rows, shortest=shortest, **limits)

    def budget(self, extra_floats: int = 0) -> int:
        """Tokens in a microbatch. `extra_floats` are kept for each, besides the layers' own."""
        width, depth = self.config.hidden_size, getattr(self.config, "num_hidden_layers", 12)
        token_bytes = 4 * (16 * width * depth + extra_floats)
        if self.device.type != "cuda":
            return int(np.clip(_CPU_BYTES // token_bytes // 128 * 128, 512, 4096))
        memory = torch.cuda.get_device_properties(self.device).total_memory
        return int(np.clip(_GPU_SHARE * memory // token_bytes, 512, 1 << 16))

    def feels_padding(self) -> bool:
        """Whether a row's result depends on the lengths of the others, as in FNet or ConvBERT."""
        if self.packs:
            return False
        lengths = np.array([6, 16])
        tokens = torch.arange(10, 32, device=self.device) % self.vocabulary
        with torch.no_grad():
            beside = self.model.base_model(**self.padded_inputs(tokens, lengths))[0][0, :6]
            alone = self.model.base_model(**self.padded_inputs(tokens[:6], lengths[:1]))[0][0]
        return bool((beside - alone).abs().max() > 1e-4 * alone.abs().max())

    def padded_inputs(self, tokens: Tensor, lengths: Indices) -> dict[str, Tensor]:
        real = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]).to(self.device)
        ids = tokens.new_full(real.shape, self.pad).masked_scatter(real, tokens)
        return {"input_ids": ids, "attention_mask": real.long()}

    @contextmanager
    def inputs(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """The model's keyword arguments. Call it before leaving the context."""
        cache = {"use_cache": False} if getattr(self.config, "use_cache", False) else {}
        if not self.packs:
            with self.seeded(0 if batch.keys is None else int(batch.keys[0])):
                yield {**self.padded_inputs(batch.inputs, batch.lengths), **cache}
            return
        rows = batch.tape.pack(batch.lengths, batch.keys)
        positions = rows.tensor(rows.positions)
        if self.kind in _POSITIONS_AFTER_PADDING:
            counted = batch.inputs != self.pad
            before = counted.cumsum(0) - counted.long()
            within = before - rows.spread(before[rows.tensor(rows.starts)])
            positions = (within + 1) * counted + self.pad
        stock = self.config._attn_implementation
        self.config._attn_implementation = PACKED
        try:
            ids = {"input_ids": batch.inputs[None], "position_ids": positions[None]}
            yield {**ids, "tape": batch.tape, **cache}
        finally:
            self.config._attn_implementation = stock

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """For stock code that draws from torch's global generator, which is then put back."""
        generator = torch.default_generator
        if self.device.type == "cuda":
            index = self.device.index
            generator = torch.cuda.default_generators[
                torch.cuda.current_device() if index is None else index
            ]
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(state)

    def hidden(self, batch: Batch, layer_weights: Sequence[float] | None = None) -> Tensor:
        """Each token's vector, rows end to end: the last layer's, or a mix of the last few."""
        with self.inputs(batch) as inputs:
            output = self.model.base_model(**inputs, output_hidden_states=layer_weights is not None)
        hidden: Tensor = output[0]
        if layer_weights is not None:
            hidden = torch.zeros_like(hidden)
            layers = output.hidden_states[-len(layer_weights) :]
            for layer, weight in zip(layers, layer_weights, strict=True):
                hidden.add_(layer, alpha=weight)
        return hidden.squeeze(0) if self.packs else hidden[inputs["attention_mask"].bool()]

    def class_logits(self, batch: Batch) -> Tensor:
        """What the stock sequence classifier gives for each row."""
        if self.packs and self.kind in DECODERS:
            hidden, rows = self.hidden(batch), batch.tape.tokens
            assert rows is not None
            # The stock model reads the last token that is not the padding token.
            steps = rows.tensor(rows.positions) * (batch.inputs != self.pad)
            last = steps.new_zeros(len(rows)).scatter_reduce(0, rows.index, steps, "amax")
            logits = self.model.score(hidden[rows.tensor(rows.starts) + last])
        else:
            with self.inputs(batch) as inputs, ExitStack() as undo:
                if self.packs:
                    self._pool_early(batch, undo)
                logits = self.model(**inputs).logits
        return cast(Tensor, logits)

    def _pool_early(self, batch: Batch, undo: ExitStack) -> None:
        """Has the encoder hand on rows of one token, which the stock classifier then reads."""
        base, rows = self.model.base_model, batch.tape.tokens
        assert rows is not None
        if self.kind in _BERT_LAYERS:
            block = base.encoder.layer[-1].attention
            block.forward = partial(first_token_attention, block)
            undo.callback(delattr, block, "forward")
        elif self.kind == "distilbert":
            undo.enter_context(_narrowed(base.transformer.layer[-1].sa_layer_norm, 1, rows))
        elif self.kind == "albert" and self.config.num_hidden_groups == 1:
            norm = base.encoder.albert_layer_groups[0].albert_layers[-1].attention.LayerNorm
            undo.enter_context(_narrowed(norm, self.config.num_hidden_layers, rows))
        mean = self.kind == "modernbert" and self.config.classifier_pooling == "mean"

        def pool(_: Any, __: Any, output: Any) -> None:
            hidden = output.last_hidden_state.squeeze(0)
            if len(hidden) != len(rows):
                hidden = row_means(hidden, rows) if mean else hidden[rows.tensor(rows.starts)]
            output.last_hidden_state = hidden[:, None]

        undo.enter_context(base.get_submodule(ENCODERS[self.kind]).register_forward_hook(pool))


def _narrowed(layer: nn.Module, call: int, rows: Segments) -> RemovableHandle:
    """Keeps only the rows' first tokens from one call of `layer`, after the last attention."""
    calls = itertools.count(1)

    def narrow(_: Any, __: Any, hidden: Tensor) -> Tensor:
        return hidden[:, rows.tensor(rows.starts)] if next(calls) == call else hidden

    return layer.register_forward_hook(narrow)


def row_means(hidden: Tensor, rows: Segments) -> Tensor:
    return rows.sum(hidden) / rows.tensor(rows.lengths)[:, None]
