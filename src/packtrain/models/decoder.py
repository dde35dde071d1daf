"""One decoder for every family, on flat [tokens, hidden] tensors. Modules have Hugging Face's names.

The inputs of three of a block's four products are cheap to make again from tensors that are kept anyway, so they
are not stored for the backward pass.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from packtrain.batch import Batch, Example
from packtrain.kernels.attention import Scoring, packed_attention
from packtrain.kernels.gated import gated
from packtrain.kernels.head import ChunkLoss
from packtrain.kernels.linear import Rebuild
from packtrain.kernels.rotary import split_and_rotate
from packtrain.models.causal import CausalModel, NamedSlice, Outputs, Site
from packtrain.models.families import Architecture, architecture_of
from packtrain.models.layers import Embedding, OutputHead, Projection, RmsNorm
from packtrain.models.lora import Lora
from packtrain.models.rotary import Rotary, fixed_up_to

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # the block's index, queries, keys, values

# A block draws nothing from torch's generators, and saving their state costs the host time.
_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def _norm(shape: Architecture, width: int | None = None) -> RmsNorm:
    return RmsNorm(width or shape.hidden, shape.norm_eps, shape.norm_offset)


def _fused(shape: Architecture, widths: dict[str, int], stored_as: str, bias: bool) -> Projection:
    return Projection(shape.hidden, {stored_as: sum(widths.values())} if shape.stored_fused else widths, bias)


class SelfAttention(nn.Module):
    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        self.shape, self.index = shape, index
        queries, keys = shape.heads * shape.head_dim, shape.key_heads * shape.head_dim
        self.qkv = _fused(shape, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, "qkv_proj", shape.qkv_bias)
        self.output = Projection(queries, {"o_proj": shape.hidden}, shape.output_bias)
        if shape.qk_norm:
            self.q_norm, self.k_norm = _norm(shape, shape.head_dim), _norm(shape, shape.head_dim)

    def forward(self, normed: Tensor, rebuild: Rebuild, rotation: Tensor, attend: Attend) -> Tensor:
        shape = self.shape
        qkv = self.qkv(normed, rebuild).view(len(normed), -1, shape.head_dim)
        query_gain, key_gain = (self.q_norm.weight, self.k_norm.weight) if shape.qk_norm else (None, None)
        heads = split_and_rotate(qkv, rotation, shape.heads, query_gain, key_gain, shape.norm_eps, shape.norm_offset)
        update: Tensor = self.output(attend(self.index, *heads).flatten(1))
        return update


class FeedForward(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        width = shape.intermediate
        self.gate_up = _fused(shape, {"gate_proj": width, "up_proj": width}, "gate_up_proj", shape.mlp_bias)
        self.down = Projection(width, {"down_proj": shape.hidden}, shape.mlp_bias)
        self._activate = partial(gated, activation=shape.activation)

    def forward(self, normed: Tensor, rebuild: Rebuild) -> Tensor:
        gate_up = self.gate_up(normed, rebuild)
        update: Tensor = self.down(self._activate(gate_up), Rebuild(self._activate, (gate_up,)))
        return update


class Block(nn.Module):
    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        self.shape, self.recompute = shape, False
        self.input_layernorm = _norm(shape)
        self.self_attn = SelfAttention(shape, index)
        self.post_attention_layernorm = _norm(shape)
        self.mlp = FeedForward(shape)
        if shape.norms_updates:
            self.pre_feedforward_layernorm, self.post_feedforward_layernorm = _norm(shape), _norm(shape)

    def forward(self, stream: Tensor, rotation: Tensor, attend: Attend) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            outputs: Tensor = _recomputed(self._compute, stream, rotation, attend)
            return outputs
        return self._compute(stream, rotation, attend)

    def _compute(self, stream: Tensor, rotation: Tensor, attend: Attend) -> Tensor:
        before_mlp, after_attention, after_mlp = self.post_attention_layernorm, None, None
        if self.shape.norms_updates:  # then Hugging Face's name for that norm means another place
            before_mlp, after_attention = self.pre_feedforward_layernorm, self.post_attention_layernorm
            after_mlp = self.post_feedforward_layernorm
        stream, normed = self.input_layernorm(stream)
        update = self.self_attn(normed, self.input_layernorm.rebuild(stream), rotation, attend)
        stream, normed = before_mlp(stream, self._finished(update, after_attention))
        return torch.add(stream, self._finished(self.mlp(normed, before_mlp.rebuild(stream)), after_mlp))

    def _finished(self, update: Tensor, norm: RmsNorm | None) -> Tensor:
        if norm is not None:
            _, update = norm(update)
        return update if self.shape.residual_scale == 1 else update * self.shape.residual_scale


class Decoder(CausalModel):
    embedding_name, head_name = "model.embed_tokens", "lm_head"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.shape = shape = architecture_of(config)
        self._rotaries = {name: Rotary(config, shape.head_dim, name) for name in shape.rotations}
        self._shares_up_to = fixed_up_to(config)
        self.embed_tokens = Embedding(self.vocabulary, shape.hidden, shape.padding_id, shape.embedding_scale)
        self.layers = nn.ModuleList(Block(shape, index) for index in range(config.num_hidden_layers))
        self.norm = _norm(shape)
        embeddings = self.embed_tokens.weight
        head = embeddings if config.tie_word_embeddings else nn.Parameter(torch.empty_like(embeddings))
        self.lm_head = OutputHead(head, shape.logit_softcap, shape.logit_divisor)

    def forward(self, batch: Batch, loss: ChunkLoss | None = None) -> Outputs:
        shape = self.shape

        def attend(index: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            scoring = Scoring(shape.attention_scale, shape.windows[index], shape.attention_softcap)
            return packed_attention(queries, keys, values, batch.layout, scoring)

        self.noise.begin(batch.tokens, batch.positions)
        rotations = {name: rotary(batch) for name, rotary in self._rotaries.items()}
        stream = self.embed_tokens(batch.tokens)
        for index, block in enumerate(self.layers):
            stream = block(stream, rotations[shape.rotations[index]], attend)
        _, normed = self.norm(stream)
        return Outputs(*self.lm_head(normed.index_select(0, batch.scored.rows), batch.scored, loss))

    def can_share(self, example: Example) -> bool:
        return self._shares_up_to is None or example.longest <= self._shares_up_to

    def recompute_blocks(self) -> None:
        for module in self.modules():
            if isinstance(module, Block):
                module.recompute = True

    def sites(self) -> dict[str, Site]:
        return {
            f"model.{path.rpartition('.')[0]}.{name}": Site(module, module.inputs, columns)
            for path, module in self.named_modules()
            if isinstance(module, Projection)
            for name, columns in module.slices.items()
        }

    def attach(self, holder: nn.Module, lora: Lora) -> None:
        holder.lora = lora

    def resize_vocabulary(self, size: int) -> None:
        for parameter in dict.fromkeys((self.embed_tokens.weight, self.lm_head.weight)):
            resized = parameter.new_empty(size, self.shape.hidden)
            resized[: len(parameter)] = parameter.detach()[:size]
            parameter.data = resized
        self.config.vocab_size = size

    def untie(self) -> None:
        self.lm_head.weight = nn.Parameter(self.embed_tokens.weight.detach().clone())
        config: Any = self.config
        config.tie_word_embeddings = False

    def base_slices(self) -> Iterator[NamedSlice]:
        for path, parameter in self.named_parameters(remove_duplicate=False):
            owner, _, kind = path.rpartition(".")
            if isinstance(module := self.get_submodule(owner), Projection):
                for name, rows in module.slices.items():
                    yield NamedSlice(f"model.{owner.rpartition('.')[0]}.{name}.{kind}", parameter, rows)
            elif ".lora." not in path:
                name = path if owner == self.head_name else f"model.{path}"
                yield NamedSlice(name, parameter, slice(0, len(parameter)))
