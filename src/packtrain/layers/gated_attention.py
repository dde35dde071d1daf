"""Qwen3.5's attention, whose result is multiplied by a sigmoid gate. Its backward pass is autograd's.

The first section of the fused matmul, `q_proj`, holds for each head the query and then its gate.
"""

from dataclasses import dataclass

from torch import Tensor

from packtrain.layers.attention import AttentionBase, AttentionSpec
from packtrain.layers.context import Context
from packtrain.ops.attention.contract import QKV
from packtrain.ops.gate import apply_gate
from packtrain.ops.rotary import HeadNorm, norm_and_rotate


@dataclass(frozen=True)
class GatedAttentionSpec(AttentionSpec):
    def build(self) -> "GatedAttention":
        return GatedAttention(self)


class GatedAttention(AttentionBase):
    def __init__(self, spec: GatedAttentionSpec) -> None:
        assert spec.qk_norm == "per_head"
        super().__init__(spec, [2 * spec.num_heads, spec.num_kv_heads, spec.num_kv_heads])

    def mix(self, projected: Tensor, context: Context) -> Tensor:
        spec, rotation = self.spec, context.rotations[self.spec.rotary]
        qkv = projected.unflatten(1, (-1, spec.head_dim))
        queries_and_gates, keys, values = QKV.within(qkv, 2 * spec.num_heads)
        queries, gates = queries_and_gates.unflatten(1, (-1, 2)).unbind(2)
        query_norm, key_norm = self._norms
        queries = norm_and_rotate(queries, HeadNorm(*query_norm.scale), rotation)
        keys = norm_and_rotate(keys, HeadNorm(*key_norm.scale), rotation)
        mixed = self._attend_under_autograd(QKV(queries, keys, values), context)
        return apply_gate(mixed, gates, "sigmoid").flatten(1)
