"""A decoder block on flat [tokens, hidden] tensors, with its backward pass. Modules have Hugging Face's names.

`compute` and `differentiate` mirror each other through a tape. The cheap activations are the norms' results, the gated
product, and normalised queries and keys. The first two fall out of their own backward kernels at the cost of a write.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from packtrain.config.engine import Recompute
from packtrain.kernels.attention.contract import Heads, Kernel, Scoring
from packtrain.kernels.fp8 import Operand
from packtrain.kernels.gated import gated, gated_backward_, product_through_gate_
from packtrain.kernels.norm import Gain, norm_backward, normalised
from packtrain.kernels.rotary import Gains, rotate, rotate_backward_
from packtrain.kernels.tape import Tape, by_hand
from packtrain.models.families import Architecture
from packtrain.models.layers import RmsNorm
from packtrain.models.projection import Learn, Projection


class Context(NamedTuple):
    """All that the blocks know of a batch besides its hidden states."""

    rotations: dict[str, Tensor]  # by name
    attention: dict[int | None, Kernel]  # by window
    row_keys: Tensor | None  # for LoRA's dropout
    overwrites: bool  # see `CausalModel.overwritten`


class Stage(nn.Module, ABC):
    """A step from the stream to the stream. Calling it runs it under autograd."""

    @property
    def keeps_only_input(self) -> bool:
        """Whether its backward pass computes the rest again."""
        return False

    @abstractmethod
    def compute(self, stream: Tensor, context: Context, tape: Tape) -> Tensor: ...

    @abstractmethod
    def differentiate(self, grad: Tensor, context: Context, tape: Tape, is_needed: bool) -> Tensor | None: ...

    def compute_apart(
        self, stream: Tensor, update: Tensor | None, context: Context, tape: Tape
    ) -> tuple[Tensor, Tensor | None]:
        """From the stream as two terms to two terms. A stage may save a kernel by leaving their sum to a norm."""
        return self.compute(joined(stream, update), context, tape), None

    def forward(self, stream: Tensor, context: Context) -> Tensor:
        return by_hand(
            lambda stream, tape: self.compute(stream, context, tape),
            lambda grad, tape, is_needed: self.differentiate(grad, context, tape, is_needed),
            stream,
            self.parameters(),
        )


def joined(stream: Tensor, update: Tensor | None) -> Tensor:
    return stream if update is None else update.add_(stream)


def scoring_of(shape: Architecture, window: int | None) -> Scoring:
    return Scoring(shape.attention_scale, window, shape.attention_softcap)


def _norm(shape: Architecture, width: int | None = None) -> RmsNorm:
    return RmsNorm(width or shape.hidden, shape.norm_eps, shape.norm_offset)


def _fused(shape: Architecture, widths: dict[str, int], stored_as: str, bias: bool) -> Projection:
    return Projection(shape.hidden, {stored_as: sum(widths.values())} if shape.stored_fused else widths, bias)


class SelfAttention(nn.Module):
    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        self.shape, self._rotation = shape, shape.rotations[index]
        self._scoring = scoring_of(shape, shape.windows[index])
        queries, keys = shape.heads * shape.head_dim, shape.key_heads * shape.head_dim
        self.qkv = _fused(shape, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, "qkv_proj", shape.qkv_bias)
        self.output = Projection(queries, {"o_proj": shape.hidden}, shape.output_bias)
        if shape.qk_norm:
            self.q_norm, self.k_norm = _norm(shape, shape.head_dim), _norm(shape, shape.head_dim)

    @property
    def _gains(self) -> Gains:
        return (self.q_norm.gain, self.k_norm.gain) if self.shape.qk_norm else None

    def compute(self, normed: Operand, context: Context, tape: Tape, keeps_all: bool) -> Tensor:
        qkv = self.qkv.compute(normed, context.row_keys, tape).unflatten(1, (-1, self.shape.head_dim))
        heads = rotate(qkv, context.rotations[self._rotation], self.shape.heads, self._gains)
        mixed, logsumexp = context.attention[self._scoring.window].forward(heads, self._scoring)
        tape.keep(qkv, mixed, logsumexp, *(heads[:2] if keeps_all and self.shape.qk_norm else (None, None)))
        return self.output.compute(Operand(mixed.flatten(1)), context.row_keys, tape)

    def differentiate(
        self, grad: Tensor, context: Context, tape: Tape, is_needed: bool
    ) -> tuple[Tensor | None, Learn | None]:
        grad_mixed, learn = self.output.differentiate(grad, context.row_keys, tape)
        qkv, mixed, logsumexp, queries, keys = tape.take(5)
        assert grad_mixed is not None
        if learn is not None:
            learn(mixed.flatten(1))
        rotation, count, gains = context.rotations[self._rotation], self.shape.heads, self._gains
        heads = Heads.within(qkv, count)
        if gains is not None:
            heads = rotate(qkv, rotation, count, gains) if queries is None else Heads(queries, keys, heads.values)
        grad_qkv, kernel = qkv.new_empty(qkv.shape), context.attention[self._scoring.window]
        grad_queries = kernel.backward(
            heads, self._scoring, mixed, logsumexp, grad_mixed.view_as(mixed), Heads.within(grad_qkv, count)
        )
        totals = [tape.total_if_trained(gain.weight) for gain in gains or ()]
        rotate_backward_(grad_qkv, grad_queries, qkv, rotation, gains, totals)
        del grad_queries
        return self.qkv.differentiate(grad_qkv.flatten(1), context.row_keys, tape, is_needed)


class FeedForward(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        width, self._activation = shape.intermediate, shape.activation
        self.gate_up = _fused(shape, {"gate_proj": width, "up_proj": width}, "gate_up_proj", shape.mlp_bias)
        self.down = Projection(width, {"down_proj": shape.hidden}, shape.mlp_bias)

    def activate(self, normed: Operand, context: Context, tape: Tape, keeps_all: bool) -> Operand:
        """All but the last product."""
        gate_up = self.gate_up.compute(normed, context.row_keys, tape)
        gated(gate_up, self._activation, activated := self.down.operand(gate_up, keeps_all))
        tape.keep(gate_up, activated.plain if keeps_all else None)
        return activated

    def differentiate(self, grad: Tensor, context: Context, tape: Tape) -> tuple[Tensor | None, Learn | None]:
        # One buffer holds the activation's gradient and then the activation. A plain product needs only the latter.
        buffer, learn = self.down.differentiate(grad, context.row_keys, tape, is_needed=not self.down.is_plain)
        gate_up, activated = tape.take(2)
        remake, scales, rounded = learn is not None and activated is None, self.gate_up.gradient_scales(tape), None
        if buffer is None:
            buffer = product_through_gate_(gate_up, grad, self.down.weight, self._activation, remake=remake)
        else:
            rounded = gated_backward_(gate_up, buffer, self._activation, remake=remake, fp8_scales=scales)
        if learn is not None:
            learn(buffer if remake and buffer is not None else activated)
        del buffer, activated
        return self.gate_up.differentiate(gate_up, context.row_keys, tape, rounded=rounded)


class LastNorm(Stage):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.weight, self._settings = nn.Parameter(torch.empty(shape.hidden)), (shape.norm_eps, shape.norm_offset)

    def compute(self, stream: Tensor, context: Context, tape: Tape) -> Tensor:
        tape.keep(stream)
        return normalised(stream, Gain(self.weight, *self._settings))

    def differentiate(self, grad: Tensor, context: Context, tape: Tape, is_needed: bool) -> Tensor | None:
        gain, total = Gain(self.weight, *self._settings), tape.total_if_trained(self.weight)
        return norm_backward(tape.take(1)[0], gain, grad, None, total, remake=False)[0]


class Block(Stage):
    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        self.shape = shape
        self.recompute: Recompute = "cheap"
        self.input_layernorm = _norm(shape)
        self.self_attn = SelfAttention(shape, index)
        self.post_attention_layernorm = _norm(shape)
        self.mlp = FeedForward(shape)
        if shape.norms_updates:
            self.pre_feedforward_layernorm, self.post_feedforward_layernorm = _norm(shape), _norm(shape)

    @property
    def keeps_only_input(self) -> bool:
        return self.recompute == "blocks"

    @property
    def _later_norms(self) -> tuple[RmsNorm | None, RmsNorm, RmsNorm | None]:
        """After attention, before the feed-forward and after it. One of Hugging Face's names means either place."""
        if self.shape.norms_updates:
            return self.post_attention_layernorm, self.pre_feedforward_layernorm, self.post_feedforward_layernorm
        return None, self.post_attention_layernorm, None

    def compute(self, stream: Tensor, context: Context, tape: Tape) -> Tensor:
        return joined(*self.compute_apart(stream, None, context, tape))

    def compute_apart(
        self, stream: Tensor, update: Tensor | None, context: Context, tape: Tape
    ) -> tuple[Tensor, Tensor]:
        if self.keeps_only_input and tape.records:
            tape.keep(stream := joined(stream, update))
            update, tape = None, Tape(records=False)
        stream, activated = self._until_last_product(stream, update, context, tape)
        update = self.mlp.down.compute(activated, context.row_keys, tape)
        return stream, self._finished(update, self._later_norms[2], tape)

    def _until_last_product(
        self, stream: Tensor, update: Tensor | None, context: Context, tape: Tape
    ) -> tuple[Tensor, Operand]:
        (after_attention, before_mlp, _), keeps_all = self._later_norms, self.recompute == "nothing"
        normed = self.self_attn.qkv.operand(stream, keeps_all)
        stream = self.input_layernorm.compute(stream, update, tape, normed, keeps_all)
        update = self._finished(self.self_attn.compute(normed, context, tape, keeps_all), after_attention, tape)
        normed = self.mlp.gate_up.operand(stream, keeps_all)
        stream = before_mlp.compute(stream, update, tape, normed, keeps_all)
        del update
        return stream, self.mlp.activate(normed, context, tape, keeps_all)

    def _record_again(self, context: Context, tape: Tape) -> None:
        _, activated = self._until_last_product(tape.take(1)[0], None, context, tape)
        if (after_mlp := self._later_norms[2]) is None:  # then nothing needs the last product
            self.mlp.down.only_record(activated, context.row_keys, tape)
        else:
            after_mlp.alone(self.mlp.down.compute(activated, context.row_keys, tape), tape)

    def differentiate(self, grad: Tensor, context: Context, tape: Tape, is_needed: bool) -> Tensor | None:
        tape.overwrites = context.overwrites
        if self.keeps_only_input:
            self._record_again(context, tape)
        (after_attention, before_mlp, after_mlp), first = self._later_norms, self.input_layernorm
        grad_normed, learn = self.mlp.differentiate(self._update_gradient(grad, after_mlp, tape), context, tape)
        grad = before_mlp.differentiate(grad_normed, tape, grad, learn)
        del grad_normed, learn
        grad_update, is_needed = self._update_gradient(grad, after_attention, tape), is_needed or first.is_trained
        grad_normed, learn = self.self_attn.differentiate(grad_update, context, tape, is_needed)
        grad = first.differentiate(grad_normed, tape, grad, learn)
        return grad if is_needed else None

    def _finished(self, update: Tensor, norm: RmsNorm | None, tape: Tape) -> Tensor:
        if norm is not None:
            update = norm.alone(update, tape)
        return update if self.shape.residual_scale == 1 else update.mul_(self.shape.residual_scale)

    def _update_gradient(self, grad: Tensor, norm: RmsNorm | None, tape: Tape) -> Tensor:
        if self.shape.residual_scale != 1:
            grad = grad * self.shape.residual_scale
        return grad if norm is None else norm.differentiate(grad, tape)
