"""Each kernel beside its plain-torch reference, at the sizes that it has in one block of a workload."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from packtrain.batch import Layout, Segment
from packtrain.layers.attention import AttentionSpec
from packtrain.layers.delta import DeltaNetSpec
from packtrain.layers.four_bit import FourBitWeight
from packtrain.layers.gated_attention import GatedAttentionSpec
from packtrain.layers.mlp import MlpSpec
from packtrain.layers.moe import MoeSpec
from packtrain.layers.per_layer_inputs import PerLayerGateSpec
from packtrain.layers.shared_kv_attention import SharedKvAttentionSpec
from packtrain.models.families import architecture_of
from packtrain.ops import backend, fp8
from packtrain.ops.adamw import Coefficients, State, TensorSlice, adamw
from packtrain.ops.attention import kernel_for
from packtrain.ops.attention.contract import QKV, Sizes
from packtrain.ops.attention.paged import PAGE, Paged
from packtrain.ops.attention.reference import ReferenceAttention
from packtrain.ops.gate import apply_gate
from packtrain.ops.gated import gated, gated_backward_, matmul_through_gate_
from packtrain.ops.head import Head
from packtrain.ops.matmul import LowRank, matmul, up_backward
from packtrain.ops.noise import dropout
from packtrain.ops.norm import NormWeight, add_norm, norm_backward
from packtrain.ops.rotary import HeadNorm, norm_and_rotate, rotate, rotate_backward_
from packtrain.ops.sampling import SamplingTensors, sample, top_k
from packtrain.ops.sinks import add_sinks_grad, apply_sinks_
from packtrain.ops.tiles import Logits
from packtrain.tools.bench.delta_kernels import delta_net_calls
from packtrain.tools.bench.expert_kernels import GroupedCall, expert_calls
from packtrain.tools.bench.timing import Calls, lone_milliseconds
from packtrain.tools.bench.workloads import Benchmark

Spec = TypeVar("Spec")

_RANK, _SEQUENCES, _TOP_K = 16, 64, 64


def bench_kernels(workload: Benchmark, like: Tensor, *, equal: bool) -> dict[str, dict[str, Any]]:
    """Times each kernel and its reference implementation, or only the latter where Triton is not used."""
    block = _Block(workload, like, equal)
    rows: dict[str, dict[str, Any]] = defaultdict(dict)

    def microseconds(call: Callable[[], object]) -> float:
        return 1000 * lone_milliseconds(call, like.device)

    with backend.reference_only():
        for name, call in block.calls():
            rows[name]["twin_microseconds"] = microseconds(call)
    for name, call in block.calls() if backend.uses_triton(like) else ():
        time = microseconds(call)
        rows[name] |= {"microseconds": time, "speedup": rows[name]["twin_microseconds"] / time}
        if isinstance(call, GroupedCall):
            rows[name]["teraflops"] = call.flops / time / 1e6
            if call.with_torch is not None and backend.uses_hopper_kernels(like):
                rows[name]["torch_teraflops"] = call.flops / microseconds(call.with_torch) / 1e6
    return dict(rows)


class _Block:
    def __init__(self, workload: Benchmark, like: Tensor, equal: bool) -> None:
        config = workload.config()
        self.like = like
        self.tokens = workload.tokens
        self.generated = workload.generated
        self.vocabulary = config.get_text_config().vocab_size
        self.layout = Layout(tuple(Segment(-1, 0, length) for length in workload.lengths(equal=equal)[0]))
        layers = architecture_of(config).layers
        self.eps = layers[0].norm.eps
        self.specs = [branch.sublayer for layer in layers for branch in layer.branches]
        self.moe = self._first(MoeSpec)
        # A model with only experts has the dense kernels timed at the width of one expert.
        self.mlp = self._first(MlpSpec) or MlpSpec(layers[0].hidden, cast(MoeSpec, self.moe).experts.width)
        self.attentions: dict[str, AttentionSpec] = {}  # one for each head size, by what it adds to a row's name
        for spec in self.specs:
            if isinstance(spec, AttentionSpec) and all(
                spec.head_dim != each.head_dim for each in self.attentions.values()
            ):
                self.attentions[f", heads of {spec.head_dim}" if self.attentions else ""] = spec

    def calls(self) -> Calls:
        mixers = self._rotary, self._attention, self._output_gates, self._delta_net
        feed_forwards = self._gated, self._experts
        for group in (self._norm, *mixers, *feed_forwards, self._lora, self._weights, self._head, self._decoding):
            yield from group()

    def _first(self, kind: type[Spec]) -> Spec | None:
        return next((each for each in self.specs if isinstance(each, kind)), None)

    def _normal(self, *shape: int) -> Tensor:
        return self.like.new_empty(shape).normal_()

    def _sum(self, *shape: int) -> Tensor:
        return self.like.new_zeros(shape, dtype=torch.float32)

    def _norm(self) -> Calls:
        width = self.mlp.hidden
        residual, other, normed = (self._normal(self.tokens, width) for _ in range(3))
        norm = NormWeight(self._normal(width), self.eps)
        yield "residual and norm", partial(add_norm, residual, other, norm, fp8.Operand(normed))
        yield "norm, backward", partial(norm_backward, residual, norm, normed, other, self._sum(width), recompute=True)

    def _rotation(self, width: int) -> Tensor:
        angles = self._normal(self.tokens, width // 2).float()
        return torch.cat([angles.cos(), angles.sin()], 1)

    def _rotary(self) -> Calls:
        """Attention with a hand-written backward pass rotates all of qkv at once, and any other a part at a time."""
        for suffix, spec in self.attentions.items():
            rotation = self._rotation(2 * len(spec.rotary.frequencies_for(1)))
            if isinstance(spec, GatedAttentionSpec | SharedKvAttentionSpec):
                queries = self._normal(self.tokens, spec.num_heads, spec.head_dim)
                head_norm = HeadNorm(self._normal(spec.head_dim), spec.norm.eps)
                function = partial(norm_and_rotate, norm=head_norm, rotation=rotation)
                yield from _under_autograd(f"norm and rotate{suffix}", function, queries)
            else:
                yield from self._rotary_of_qkv(spec, rotation)

    def _rotary_of_qkv(self, spec: AttentionSpec, rotation: Tensor) -> Calls:
        count = spec.num_heads
        qkv, grad_qkv = self._qkv(spec, self.tokens), self._qkv(spec, self.tokens)
        norm = NormWeight(self._normal(spec.head_dim), spec.norm.eps)
        norms = (norm, norm) if spec.qk_norm else None
        yield "rotary", partial(rotate, qkv, rotation, count, norms)
        sums = [self._sum(spec.head_dim)] * 2
        yield "rotary, backward", partial(rotate_backward_, grad_qkv, grad_qkv[:, :count], qkv, rotation, norms, sums)

    def _qkv(self, spec: AttentionSpec, tokens: int) -> Tensor:
        return self._normal(tokens, spec.num_heads + 2 * spec.num_kv_heads, spec.head_dim)

    def _attention(self) -> Calls:
        for suffix, spec in self.attentions.items():
            heads, grads = (QKV.within(self._qkv(spec, self.tokens), spec.num_heads) for _ in range(2))
            sizes = Sizes(spec.num_heads, spec.num_kv_heads, spec.head_dim, self.like.dtype, self.like.device)
            fused = backend.uses_triton(self.like)
            kernel = kernel_for(self.layout, sizes, spec.params) if fused else ReferenceAttention(self.layout.segments)
            yield f"attention{suffix}", partial(kernel.forward, heads, spec.params)
            results = *kernel.forward(heads, spec.params), self._normal(*heads.queries.shape)
            yield f"attention{suffix}, backward", partial(kernel.backward, heads, spec.params, *results, grads)
            if spec.sinks:
                outputs, logsumexp, grad = results
                sinks, grad_sum = self._normal(spec.num_heads), self._sum(spec.num_heads)
                yield "sinks", partial(apply_sinks_, outputs, logsumexp, sinks)
                yield "sinks, backward", partial(add_sinks_grad, grad_sum, outputs, logsumexp, sinks, grad)

    def _output_gates(self) -> Calls:
        if spec := self._first(GatedAttentionSpec):
            values, gates = self._normal(2, self.tokens, spec.num_heads, spec.head_dim)
            yield from _under_autograd("attention's gate", partial(apply_gate, activation="sigmoid"), values, gates)
        if per_layer := self._first(PerLayerGateSpec):
            values, gates = self._normal(2, self.tokens, 1, per_layer.width)
            function = partial(apply_gate, activation=per_layer.activation)
            yield from _under_autograd("per-layer gate", function, values, gates)

    def _delta_net(self) -> Calls:
        if spec := self._first(DeltaNetSpec):
            yield from delta_net_calls(spec, self.layout, self.like, _SEQUENCES)

    def _gated(self) -> Calls:
        width, activation = self.mlp.intermediate, self.mlp.activation
        gate_up, activated = self._normal(self.tokens, 2 * width), self._normal(self.tokens, width)
        yield "gate", partial(gated, gate_up, activation, fp8.Operand(activated))
        yield "gate, backward", partial(gated_backward_, gate_up, activated, activation, recompute=True)
        factors = self._normal(self.tokens, self.mlp.hidden), self._normal(self.mlp.hidden, width)
        yield "matmul and gate, backward", partial(matmul_through_gate_, gate_up, *factors, activation, recompute=True)

    def _experts(self) -> Calls:
        if self.moe is not None:
            yield from expert_calls(self.moe, self.tokens, _RANK, self.like)

    def _lora(self) -> Calls:
        depth, width = self.mlp.hidden, 2 * self.mlp.intermediate
        inputs, low, up = self._normal(self.tokens, depth), self._normal(self.tokens, _RANK), self._normal(width, _RANK)
        yield "matmul with LoRA", partial(matmul, inputs, self._normal(width, depth).T, LowRank(low, up.T))
        grad, grad_low = self._normal(self.tokens, width), torch.empty_like(low)
        yield "LoRA, backward", partial(up_backward, grad, low, up, 2.0, grad_low, self._sum(width, _RANK))
        yield "LoRA's dropout", partial(dropout, inputs, torch.arange(self.tokens, device=inputs.device), 1, 0.1)

    def _weights(self) -> Calls:
        weight = self._normal(2 * self.mlp.intermediate, self.mlp.hidden)
        if backend.has_fp8(weight.device):
            yield "FP8, rounding", partial(fp8.quantised, weight)
            yield "FP8, transposing", partial(fp8.transposed, *fp8.quantised(weight), weight)
        if weight.is_cuda and find_spec("bitsandbytes"):
            yield "4 bits, unpacking", FourBitWeight([weight])
        means, squares = weight.new_zeros(2, weight.numel())
        state = State(self._sum(weight.numel()), means, squares, None)
        step = Coefficients(self._sum().add_(1), 0.1, 0.001, 1e-5, 1.0, 1e-8, 0.0, 0)
        yield "AdamW", partial(adamw([TensorSlice("weight", weight, 0, 0, decays=True)], state), step)

    def _head(self) -> Calls:
        width = self.mlp.hidden
        head = Head(Logits(self._normal(self.vocabulary, width).mul_(width**-0.5)))
        targets = torch.randint(self.vocabulary, (self.tokens,), device=self.like.device)
        yield "log-probabilities", partial(head.logprobs, self._normal(self.tokens, width), targets)

    def _decoding(self) -> Calls:
        device, fused = self.like.device, backend.uses_triton(self.like)
        prompt, new = self.generated
        positions = torch.full((_SEQUENCES,), prompt + new // 2, device=device)
        table = torch.arange(_SEQUENCES * ((prompt + new) // PAGE + 1), device=device).view(_SEQUENCES, -1)
        for suffix, spec in self.attentions.items():
            pages = self._normal(table.numel(), 2, spec.num_kv_heads, PAGE, spec.head_dim)
            heads = QKV.within(self._qkv(spec, _SEQUENCES), spec.num_heads)
            plan = Paged(pages, pages, positions.new_zeros(()), table, positions)
            yield f"paged attention{suffix}", partial(plan.forward, heads, spec.params)
        logits = self._sum(_SEQUENCES, self.vocabulary).normal_(0, 3)
        yield "top-k", partial(top_k, logits, _TOP_K, fused=fused)
        for name, top_p in (("sampling", 1.0), ("sampling with top-p", 0.9)):
            settings = logits.new_tensor([(1, 0, top_p, 0)] * _SEQUENCES)
            tensors = SamplingTensors(settings, positions, positions, 0, top_p < 1)
            yield name, partial(sample, logits, tensors, fused=fused)


def _under_autograd(name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Calls:
    leaves = [each.detach().requires_grad_() for each in inputs]
    yield name, partial(function, *leaves)
    outputs = function(*leaves)
    grad = torch.randn_like(outputs)

    def backward() -> object:
        with torch.autograd.set_multithreading_enabled(False):  # `reference_only` holds only on this thread
            return torch.autograd.grad(outputs, leaves, grad, retain_graph=True)

    yield f"{name}, backward", backward
