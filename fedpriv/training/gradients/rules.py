"""Layer rules: a layer's forward pass, with a note of how its parameters' gradients are formed.

Rules go by exact class, since a subclass may compute anything. Classes of other libraries are
given by name, so that none is imported.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.training.gradients.factors import Factors
from fedpriv.training.gradients.tape import Tape, UntraceableError

Rule = Callable[..., Tensor]

_RULES: dict[type | str, Rule] = {}


def rule(*layers: type[nn.Module] | str) -> Callable[[Rule], Rule]:
    """Registers `forward(tape, layer, *inputs)` for engines that are made from now on."""

    def register(forward: Rule) -> Rule:
        _RULES.update(dict.fromkeys(layers, forward))
        return forward

    return register


def rule_for(layer: nn.Module) -> Rule | None:
    kind = type(layer)
    # Weight normalisation and pruning put a computed tensor in a parameter's place.
    computed = any(isinstance(vars(layer).get(name), Tensor) for name in ("weight", "bias"))
    if computed or "forward" in vars(layer) or getattr(layer, "scale_grad_by_freq", False):
        return None
    return _RULES.get(kind) or _RULES.get(f"{kind.__module__}.{kind.__qualname__}")


@rule(nn.Linear)
def _linear(tape: Tape, layer: nn.Linear, input: Tensor) -> Tensor:
    return tape.linear(input, layer.weight, layer.bias)


@rule("transformers.pytorch_utils.Conv1D")
def _transposed_linear(tape: Tape, layer: Any, x: Tensor) -> Tensor:
    return tape.linear(x, layer.weight, layer.bias, transposed=True)


@rule(nn.Embedding)
def _embedding(tape: Tape, layer: nn.Embedding, input: Tensor) -> Tensor:
    ids, table = input, tape.value(layer.weight)
    if not tape.trains(layer.weight):
        return functional.embedding(ids, table)
    if tape.tokens is None and len(tape.groups) > 1 and ids.ndim > 1 and len(ids) == 1:
        # Position ids that the model would broadcast: each row needs a gradient of its own.
        ids = ids.expand(tape.groups.total, *ids.shape[1:])
    places, flat = tape.places(ids.shape), ids.reshape(-1).long()

    def gradient(ids: Tensor, g: Tensor) -> Factors:
        if layer.padding_idx is not None:
            g = g.masked_fill((ids == layer.padding_idx)[:, None], 0)
        return Factors(ids, g, places.groups)

    y = functional.embedding(flat, table) if table.ndim == 2 else table[places.owners.index, flat]
    return tape.watch(y, flat, places, (layer.weight, gradient)).view(*ids.shape, -1)


def scaled(tape: Tape, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x * weight + bias` over the last axes, as at the end of a normalisation layer."""
    if not tape.trains(weight, bias):
        return x * weight if bias is None else torch.addcmul(bias, x, weight)
    places, flat = tape.places(x.shape[: -weight.ndim]), x.reshape(-1, *weight.shape)
    gain = tape.spread(weight, places)
    y = flat * gain if bias is None else torch.addcmul(tape.spread(bias, places), flat, gain)
    total = places.groups.sum
    rules = (weight, lambda x, g: total(x * g)), (bias, lambda x, g: total(g))
    return tape.watch(y, flat, places, *rules).view(x.shape)


@rule(nn.LayerNorm)
def _layer_norm(tape: Tape, layer: nn.LayerNorm, input: Tensor) -> Tensor:
    if not tape.trains(layer.weight, layer.bias):
        return nn.LayerNorm.forward(layer, input)
    normal = functional.layer_norm(input, layer.normalized_shape, eps=layer.eps)
    return scaled(tape, normal, layer.weight, layer.bias)


@rule(nn.RMSNorm)
def _rms_norm(tape: Tape, layer: nn.RMSNorm, x: Tensor) -> Tensor:
    normal = functional.rms_norm(x, list(layer.normalized_shape), eps=layer.eps)
    return normal if layer.weight is None else scaled(tape, normal, layer.weight)


@rule(
    "transformers.models.llama.modeling_llama.LlamaRMSNorm",
    "transformers.models.mistral.modeling_mistral.MistralRMSNorm",
    "transformers.models.qwen2.modeling_qwen2.Qwen2RMSNorm",
    "transformers.models.qwen3.modeling_qwen3.Qwen3RMSNorm",
)
def _llama_norm(tape: Tape, layer: Any, hidden_states: Tensor) -> Tensor:
    normal = functional.rms_norm(
        hidden_states.float(), layer.weight.shape, eps=layer.variance_epsilon
    )
    return scaled(tape, normal.to(hidden_states.dtype), layer.weight)


@rule("transformers.activations.NewGELUActivation")
def _tanh_gelu(tape: Tape, layer: nn.Module, input: Tensor) -> Tensor:
    """The same formula in one kernel. Written out, it keeps five tensors for the backward pass."""
    return functional.gelu(input, approximate="tanh")


@rule(nn.Dropout)
def _dropout(tape: Tape, layer: nn.Dropout, input: Tensor) -> Tensor:
    if tape.masks is None or not layer.training or not layer.p:
        return nn.Dropout.forward(layer, input)
    return tape.masks.apply(input, tape.masks.draw(input.shape[:-1].numel()), layer.p)


@rule(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.GroupNorm, nn.PReLU)
def _row_by_row(tape: Tape, layer: nn.Module, input: Tensor) -> Tensor:
    """For layers that take rows on their first axis: autograd itself, mapped over the rows."""
    own: dict[str, Tensor] = dict(layer.named_parameters())
    stock = type(layer).forward
    if len(tape.groups) == 1 or not tape.trains(*own.values()):
        return stock(layer, input)  # type: ignore[no-any-return]
    values = {name: tape.value(parameter) for name, parameter in own.items()}
    if any(values[name].ndim != own[name].ndim for name in own):
        raise UntraceableError
    places = tape.places(input.shape[:1])

    def call(values: dict[str, Tensor], x: Tensor) -> Tensor:
        twin = object.__new__(type(layer))
        vars(twin).update(vars(layer), _parameters={**layer._parameters, **values})
        return stock(twin, x)  # type: ignore[no-any-return]

    def gradient_of(name: str) -> Callable[[Tensor, Tensor], Tensor]:
        exact = {key: value.to(tape.dtype) for key, value in values.items()}

        def weighted(value: Tensor, x: Tensor, g: Tensor) -> Tensor:
            return (call({**exact, name: value}, x[None]) * g).sum()

        by_row = torch.vmap(torch.func.grad(weighted), in_dims=(None, 0, 0))
        return lambda x, g: places.groups.sum(by_row(exact[name], x, g))

    rules = [(parameter, gradient_of(name)) for name, parameter in own.items()]
    return tape.watch(call(values, input), input, places, *rules)
