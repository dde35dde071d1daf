"""Gemma 4's attention. Queries, keys and values are all normed, the values without a weight.

A layer has its keys and values from one of three places: a projection for each, one projection for both, or an earlier
layer. In that case they arrive as two side tensors, [tokens, num_kv_heads * head_dim], and decoding reads that layer's
pages. The backward pass is autograd's.
"""

from dataclasses import dataclass

from torch import Tensor

from packtrain.layers.attention import AttentionBase, AttentionSpec
from packtrain.layers.context import Context, Decode
from packtrain.layers.sublayer import Sublayer, WorstBatch
from packtrain.ops.attention.contract import QKV
from packtrain.ops.rotary import HeadNorm, norm_and_rotate


@dataclass(frozen=True)
class SharedKvAttentionSpec(AttentionSpec):
    """`qkv_names` has only the projections that the layer holds, and `norm_names` likewise."""

    shared_name: str | None = None  # under which its keys and values are handed on, or it finds an earlier layer's

    def build(self) -> "SharedKvAttention":
        return SharedKvAttention(self)

    @property
    def reuses(self) -> bool:
        return len(self.qkv_names) == 1

    @property
    def sides(self) -> tuple[str, ...]:
        return () if self.shared_name is None else (f"keys of {self.shared_name}", f"values of {self.shared_name}")

    @property
    def reads(self) -> dict[str, int]:
        return dict.fromkeys(self.sides, self.num_kv_heads * self.head_dim) if self.reuses else {}

    @property
    def writes(self) -> tuple[str, ...]:
        return () if self.reuses else self.sides


class SharedKvAttention(AttentionBase):
    spec: SharedKvAttentionSpec

    def __init__(self, spec: SharedKvAttentionSpec) -> None:
        assert spec.qk_norm == "per_head"
        assert not spec.sinks  # decoding would apply those of the layer whose keys it reuses
        heads = [spec.num_heads] + [spec.num_kv_heads] * (len(spec.qkv_names) - 1)
        super().__init__(spec, heads)
        self._heads = heads
        if spec.reuses:
            self.page_shape = Sublayer.page_shape

    def mix(self, projected: Tensor, context: Context) -> Tensor:
        spec, rotation = self.spec, context.rotations[self.spec.rotary]
        projected = projected.unflatten(1, (-1, spec.head_dim))
        # Autograd would copy the gradient of a split into one part.
        parts = [projected] if spec.reuses else list(projected.split_with_sizes(self._heads, 1))
        queries = norm_and_rotate(parts[0], HeadNorm(*self._norms[0].scale), rotation)
        if spec.reuses:
            keys, values = (context.sides[name].unflatten(1, (-1, spec.head_dim)) for name in spec.sides)
        else:
            keys = norm_and_rotate(parts[1], HeadNorm(*self._norms[1].scale), rotation)
            values = norm_and_rotate(parts[-1], HeadNorm(None, spec.norm.eps), None)
        if spec.writes:
            context.sides.update(zip(spec.writes, (keys.flatten(1), values.flatten(1)), strict=True))
        return self._attend_under_autograd(QKV(queries, keys, values), context).flatten(1)

    def _attend(self, heads: QKV, context: Context) -> tuple[Tensor, Tensor]:
        if not self.spec.reuses:
            return super()._attend(heads, context)
        if isinstance(context.sampling, Decode):  # the new key and value are stored again, which changes nothing
            return self._writer(context.sampling)._attend(heads, context)
        return self._attend_by_plan(QKV(heads.queries, *context.gathered.get(self.spec.sides, heads[1:])), context)

    def _writer(self, step: Decode) -> "SharedKvAttention":
        """The layer whose keys and values it reuses, which has the same window and scale."""
        others = (each for each in step.caches if isinstance(each, SharedKvAttention))
        return next(each for each in others if each.spec.writes == self.spec.sides)

    @property
    def transient_width(self) -> int:
        """Attention's gradients, and the same again from the norms."""
        return 2 * (self.spec.num_heads + 2 * self.spec.num_kv_heads) * self.spec.head_dim

    def backward_bytes(self, worst: WorstBatch, tokens: int, itemsize: int) -> float:
        """`transient_width` has the gradient of qkv already."""
        return super().backward_bytes(worst, tokens, itemsize) - tokens * itemsize * self.projection.outputs
