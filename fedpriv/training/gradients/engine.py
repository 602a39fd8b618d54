"""Sums of gradients, each unit's clipped to a bound, from one backward pass a microbatch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedpriv.errors import FedprivError
from fedpriv.privacy.clipping import clip_factors
from fedpriv.training.gradients.microbatches import Work, run_lengths, runs
from fedpriv.training.gradients.rules import rule_for
from fedpriv.training.gradients.segments import Indices, Segments
from fedpriv.training.gradients.sums import Held, Totals
from fedpriv.training.gradients.tape import Tape, UntraceableError

Losses = Callable[[Indices, Tape], Tensor]

# Far below this, the squares of a gradient underflow in float32 and it would go unclipped.
LEAST_CLIP_NORM = 1e-12


@dataclass(frozen=True)
class Sums:
    """The result of a step. All of it depends on the rows, and none of it is noised yet."""

    flat: Tensor  # (owners, size)
    norms: Tensor  # of each unit before clipping; NaN for a blank, or if nothing was clipped
    losses: Tensor  # of each row, unweighted; NaN for a blank


class Engine:
    """Works on the parameters of `model` that require a gradient when the engine is made.

    The model is changed only while a microbatch goes through it, and `.grad` is never touched.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.size = sum(parameter.numel() for parameter in self.parameters.values())
        # Set once the model has shown a use of a parameter that no rule can follow in a batch.
        self.one_by_one = False
        # Whether linear layers use `exact_product`. It takes one owner at a time.
        self.exact = False
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        self._slots = [
            (layer, key, names[id(parameter)])
            for layer in model.modules()
            for key, parameter in layer._parameters.items()
            if id(parameter) in names
        ]
        self._rules = [(layer, rule) for layer in model.modules() if (rule := rule_for(layer))]
        self._verified: set[str] = set()

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """That of norms and sums: float32, or float64 for a model in float64."""
        first = next(iter(self.parameters.values()), torch.empty(0))
        return torch.promote_types(first.dtype, torch.float32)

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a flat tensor by parameter name. Leading axes are kept."""
        parts = flat.split([parameter.numel() for parameter in self.parameters.values()], dim=-1)
        return {
            name: part.view(flat.shape[:-1] + parameter.shape)
            for (name, parameter), part in zip(self.parameters.items(), parts, strict=True)
        }

    def clipped_sum(
        self,
        losses: Callable[[Tensor], Tensor],
        rows: Sequence[int] | Indices | Tensor,
        clip_norm: float,
        *,
        units: Sequence[int] | Indices | None = None,
        microbatch_size: int = 16,
    ) -> Sums:
        """For a loop of one's own. `losses(chosen)` gives one loss for each of some of the `rows`.

        Rows with the same entry in `units` are averaged, and then clipped as one.
        """
        chosen = torch.as_tensor(rows, dtype=torch.long)
        count = len(chosen)
        if units is not None and len(units) != count:
            raise FedprivError(f"There are {count} rows but {len(units)} units: give one a row.")
        if not microbatch_size >= 1:
            raise FedprivError(f"microbatch_size must be at least 1, not {microbatch_size}.")
        numbers = np.arange(count) if units is None else np.unique(units, return_inverse=True)[1]
        ones = np.ones(count, np.int64)
        work = Work(numbers, ones - 1, 1 / np.bincount(numbers)[numbers], ones, microbatch_size)
        return self.run(lambda part, _: losses(chosen[part]), work, 1, np.array([clip_norm]))

    def run(
        self,
        losses: Losses,
        work: Work,
        owners: int,
        clip_norms: NDArray[np.float64] | None = None,
        values: Tensor | None = None,
    ) -> Sums:
        """The sum for each owner, with its units clipped to its entry of `clip_norms` if given.

        `values` stands in for the trainable parameters: flat, or flat with one row an owner.
        """
        if not self.parameters:
            raise FedprivError("The model has no parameter that requires a gradient.")
        if clip_norms is not None:
            if not ((clip_norms >= LEAST_CLIP_NORM) & (clip_norms < np.inf)).all():
                raise FedprivError(
                    f"clip_norm must be finite and at least {LEAST_CLIP_NORM}, "
                    f"not {clip_norms.min()}."
                )
            _refuse_mixing_layers(self.model)
        try:
            return _Step(self, losses, work, owners, clip_norms, values).run()
        except UntraceableError:
            self.one_by_one = True
        return _Step(self, losses, work, owners, clip_norms, values).run()

    @contextmanager
    def scoring(self, rows: int, values: Tensor | None = None) -> Iterator[Tape]:
        """A forward pass on the rules' fast path, with no gradients."""
        groups, owners = (Segments(np.array([n]), self.device) for n in (rows, 1))
        named = None if values is None else self.named(values)
        with torch.no_grad(), self._taping(groups, owners, named, None) as (tape, _):
            yield tape

    @contextmanager
    def _taping(
        self,
        groups: Segments,
        owners: Segments,
        values: dict[str, Tensor] | None,
        sink: Held | Totals | None,
    ) -> Iterator[tuple[Tape, dict[str, Tensor]]]:
        """Puts the rules, and stand-ins for the parameters, into the model for one pass.

        Rules compute with detached values, so a stand-in gets a gradient only from other uses.
        """
        if values is None:
            values = {name: parameter.detach() for name, parameter in self.parameters.items()}
        leaves = {}
        for name, value in values.items():
            shared = value if value.ndim == self.parameters[name].ndim else value[0]
            leaves[name] = shared.detach().requires_grad_()
        names = {id(leaf): name for name, leaf in leaves.items()}
        tape = Tape(groups, owners, names, values, sink, self.dtype)
        tape.exact = self.exact
        try:
            for layer, key, name in self._slots:
                layer._parameters[key] = leaves[name]  # type: ignore[assignment]
            for layer, rule in self._rules:
                vars(layer)["forward"] = partial(rule, tape, layer)
            yield tape, leaves
        finally:
            for layer, key, name in self._slots:
                layer._parameters[key] = self.parameters[name]
            for layer, _ in self._rules:
                vars(layer).pop("forward", None)


class _Step:
    """One call of `Engine.run`."""

    def __init__(
        self,
        engine: Engine,
        losses: Losses,
        work: Work,
        owners: int,
        clip_norms: NDArray[np.float64] | None,
        values: Tensor | None,
    ) -> None:
        self.engine, self.losses, self.work, self.values = engine, losses, work, values
        flat = _zeros(owners, engine.size, engine.dtype, engine.device)
        unknown = partial(flat.new_full, fill_value=torch.nan)
        units = int(work.units.max(initial=-1)) + 1
        self.sums = Sums(flat, unknown((units,)), unknown((len(work.units),)))
        self.totals = engine.named(flat)
        self.bounds = None if clip_norms is None else flat.new_tensor(clip_norms)

    def run(self) -> Sums:
        work, alone = self.work, self.engine.one_by_one
        if self.bounds is None:
            for rows in work.cut(work.ordered()):
                for part in runs(rows, work.owners) if alone else [rows]:
                    self._add(part)
        else:
            for rows in work.cut(work.ordered(), together=work.units):
                for part in runs(rows, work.units) if alone else [rows]:
                    self._add_clipped(part, self.bounds)
        return self.sums

    def _tensor(self, indices: Indices) -> Tensor:
        return torch.from_numpy(indices).to(self.sums.flat.device)

    def _segments(self, values: Indices) -> Segments:
        return Segments(run_lengths(values), self.sums.flat.device)

    def _add(self, rows: Indices) -> None:
        groups = self._segments(self.work.owners[rows])
        present = self._tensor(self.work.owners[rows[groups.starts]])
        owners = self._segments(np.arange(len(groups)))
        losses = self._backward(rows, groups, owners, present, Totals(self.totals, present))
        self.sums.losses[self._tensor(rows)] = losses

    def _add_clipped(self, rows: Indices, bounds: Tensor) -> None:
        work = self.work
        groups = self._segments(work.units[rows])
        firsts = rows[groups.starts]
        owners = self._segments(work.owners[firsts])
        present = self._tensor(work.owners[firsts[owners.starts]])
        held = Held(Totals(self.totals, present), owners)
        if work.fitting(rows) < len(rows):
            losses = self._hold_large_unit(rows, held)
        else:
            losses = self._backward(rows, groups, owners, present, held)
        norms = held.norms(self.sums.flat)
        if norms.isfinite().all() and losses.isfinite().all():
            held.release(clip_factors(norms, owners.spread(bounds[present])))
            self.sums.norms[self._tensor(work.units[firsts])] = norms
            self.sums.losses[self._tensor(rows)] = losses
        elif len(groups) > 1:
            # One bad value spoils every sum that it enters. Alone, only its own unit is dropped.
            del held
            for part in runs(rows, work.units):
                self._add_clipped(part, bounds)

    def _hold_large_unit(self, rows: Indices, held: Held) -> Tensor:
        """A person with more rows than fit in one pass is summed in several, then clipped."""
        work, values = self.work, self.values
        if values is not None and values.ndim == 2:
            values = values[work.owners[rows[0]]]
        zeros = np.zeros(len(rows), np.int64)
        alone = replace(
            work,
            units=zeros,
            owners=zeros,
            weights=work.weights[rows],
            sizes=work.sizes[rows],
            widths=None,
        )
        step = _Step(
            self.engine, lambda i, tape: self.losses(rows[i], tape), alone, 1, None, values
        )
        losses = step.run().losses
        for name, gradient in step.totals.items():
            held.add(name, gradient)
        return losses

    def _values_of(self, present: Tensor) -> dict[str, Tensor] | None:
        values = self.values
        if values is not None and values.ndim == 2:
            values = values[int(present[0])] if len(present) == 1 else values[present]
        return None if values is None else self.engine.named(values)

    def _backward(
        self,
        rows: Indices,
        groups: Segments,
        owners: Segments,
        present: Tensor,
        sink: Held | Totals,
    ) -> Tensor:
        engine = self.engine
        taping = engine._taping(groups, owners, self._values_of(present), sink)
        with torch.enable_grad(), taping as (tape, leaves):
            losses = self._forward(rows, tape)
            weights = losses.new_tensor(self.work.weights[rows])
            sources = [tape.anchor, *leaves.values()]
            with torch.autocast(groups.device.type, enabled=False):
                if tape.tokens is None and len(groups) > 1 and tape.watched - engine._verified:
                    _check_rows_are_apart(tape, losses, sources)
                    # A gradient of zeros, as below a layer that starts at zero, has shown nothing.
                    engine._verified |= {n for n in tape.watched if tape.heard.get(n, True)}
                strays = torch.autograd.grad(
                    losses + tape.anchor, sources, weights, allow_unused=True
                )
        for name, gradient in zip(leaves, strays[1:], strict=True):
            if gradient is not None:
                if len(groups) > 1:
                    raise UntraceableError
                sink.add(name, gradient[None].to(engine.dtype))
        return losses.detach().to(engine.dtype)

    def _forward(self, rows: Indices, tape: Tape) -> Tensor:
        try:
            losses = self.losses(rows, tape)
        except RuntimeError as error:
            # Giving every row its own positions may not suit the model. A real fault comes again.
            if tape.tokens is None and len(tape.groups) > 1 and not self.engine._verified:
                raise UntraceableError from error
            raise
        if losses.shape != (len(rows),):
            raise FedprivError(
                f"Expected one loss for each of {len(rows)} rows, and got shape "
                f'{tuple(losses.shape)}. Use reduction="none", and average within each row.'
            )
        return losses


def _zeros(rows: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """NumPy asks for huge pages. Torch's small ones can cost more in faults than the gradient."""
    if device.type == "cpu" and dtype == torch.float32:
        return torch.from_numpy(np.zeros((rows, size), np.float32))
    return torch.zeros(rows, size, dtype=dtype, device=device)


def _check_rows_are_apart(tape: Tape, losses: Tensor, sources: list[Tensor]) -> None:
    """Shapes can mislead, so test that half of the losses reach only their own half of a layer."""
    odd = torch.arange(len(tape.groups), device=losses.device) % 2 == 1
    for silent in (odd, ~odd):
        tape.silent = silent
        weights = tape.groups.spread(~silent).to(losses.dtype)
        torch.autograd.grad(losses, sources, weights, retain_graph=True, allow_unused=True)
    tape.silent = None


def _refuse_mixing_layers(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            if layer.training or layer.running_mean is None:
                fault = "mixes the rows of a batch. Use GroupNorm, or fixed statistics in eval mode"
                raise FedprivError(f"Layer {name} ({type(layer).__name__}) {fault}.")
        elif (layer.training and vars(layer).get("track_running_stats")) or (
            vars(layer).get("max_norm") is not None
        ):
            raise FedprivError(
                f"Layer {name} ({type(layer).__name__}) writes what it sees of the rows into the "
                "model, with no noise. Turn off its track_running_stats or max_norm."
            )
