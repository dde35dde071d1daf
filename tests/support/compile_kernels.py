"""Compiles every kernel for a GPU that is not here, through the real launchers, and prints what each needs.

Run as `python -m tests.support.compile_kernels CAPABILITY`, in a process without Triton's interpreter.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from packtrain import linear_cross_entropy, token_logprobs
from packtrain.batch import Layout, Segment
from packtrain.layers.context import Context, Decode, LayerCache, Prefill
from packtrain.layers.delta import DeltaNetSpec
from packtrain.layers.experts import Experts, ExpertsSpec
from packtrain.layers.four_bit import FourBitWeight
from packtrain.layers.grouped_linear import ExpertLora
from packtrain.layers.linear import Linear
from packtrain.layers.lora import Lora, Noise, Target
from packtrain.layers.norm import NormSpec
from packtrain.layers.tape import Tape
from packtrain.ops import backend, fp8, mxfp4, nf4
from packtrain.ops.accumulate import Accumulator, attach_accumulator
from packtrain.ops.adamw import Coefficients, State, TensorSlice, adamw
from packtrain.ops.attention import packed_attention
from packtrain.ops.attention.contract import QKV, AttentionParams
from packtrain.ops.attention.paged import Paged
from packtrain.ops.conv import ConvPlan, gated_conv
from packtrain.ops.delta.contract import DeltaSizes
from packtrain.ops.divergence import Teacher, divergence_loss
from packtrain.ops.expert_gate import ClampedGate
from packtrain.ops.gate import apply_gate
from packtrain.ops.gated import gated, gated_backward_, matmul_through_gate_
from packtrain.ops.grouped import Groups
from packtrain.ops.head import Head
from packtrain.ops.layer_norm import FusedLayerNorm
from packtrain.ops.matmul import LowRank, fp8_matmul, matmul, up_backward
from packtrain.ops.movable import Movable
from packtrain.ops.noise import dropout
from packtrain.ops.norm import NormWeight, add_norm
from packtrain.ops.rotary import HeadNorm, norm_and_rotate
from packtrain.ops.sampling import SamplingTensors, sample
from packtrain.ops.tiles import Logits
from tests.support import by_hand


def compile_only(capability):
    """From here on a launch compiles its kernel, adds it to the returned dict and runs nothing."""
    compiled, launch = {}, triton.JITFunction.run

    def run(self, *arguments, warmup, **options):
        kernel = launch(self, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = run
    torch.testing.assert_close = lambda *_: None  # of results that nothing has written
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    backend.uses_triton = lambda tensor: True
    backend.gpu_properties = lambda device: backend.GpuProperties(capability // 10, 132)
    return compiled


def launch_hoppers_own(zeros, backward):
    for window in (None, 2):
        heads = [zeros(4, count, 128) for count in (8, 4, 4)]
        backward(packed_attention(*heads, Layout((Segment(-1, 0, 4),)), AttentionParams(0.1, window)))
    heads = [zeros(4, count, 256) for count in (8, 1, 1)]
    backward(packed_attention(*heads, Layout((Segment(-1, 0, 4),)), AttentionParams(0.1, 2)))
    rows, weight, low = (zeros(*shape).detach() for shape in ((128 * 132, 256), (256, 256), (128 * 132, 64)))
    values, scales = fp8.quantised(weight, torch.ones(256))
    add_norm(weight, None, NormWeight(weight[0], 1e-6), fp8.Operand.empty(weight, 256, in_fp8=True))
    gated(weight, "silu", fp8.Operand.empty(weight, 128, in_fp8=True))
    gated_backward_(weight, weight[:, :128], "silu", recompute=True, fp8_scales=scales)
    for lora in (None, LowRank(low[:256], weight[:64])):
        matmul_through_gate_(zeros(256, 512).detach(), weight, weight, "gelu_tanh", lora, recompute=True)
    for rank in (3, 16, 32):
        up_backward(rows, low[:, :rank], weight[:, :rank], 2.0, low[:, :rank], weight.float())
    for source in (weight, values):
        fp8.transposed(source, scales, weight)
    for right, low_right in ((weight, weight[:64]), (weight.T, weight[:, :64].contiguous().T)):
        matmul(rows, right, LowRank(low, low_right))
        fp8_matmul(fp8.quantised(rows), values.T, scales, torch.bfloat16, LowRank(low, low_right))


def launch_decoding():
    numbers = torch.zeros(64, 64, dtype=torch.int64)
    plain, capped = AttentionParams(0.1), AttentionParams(0.1, 2, 50.0)
    for rows, head_dim, params in ((64, 128, plain), (1, 256, capped), (1, 512, plain)):
        qkv = torch.zeros(rows, 32, head_dim, dtype=torch.bfloat16)
        Paged(qkv, qkv, numbers[0, 0], numbers[:rows], numbers[0]).forward(QKV.within(qkv, 16), params)
    qkv = torch.zeros(1, 80, 64, dtype=torch.bfloat16)  # gpt-oss
    plan = Paged(qkv, qkv, numbers[0, 0], numbers[:1], numbers[0])
    plan.forward(QKV.within(qkv, 64), AttentionParams(0.1, 128), qkv[0, 0])
    states = Movable.of(torch.zeros(4, 2, 2048))
    states.set_rows(numbers[0], states.rows(numbers[0]).bfloat16())
    for limits in ((0, False), (64, True)):
        sample(torch.zeros(2, 151_936), SamplingTensors(torch.zeros(2, 4), numbers[0], numbers[0], *limits), fused=True)


def launch_few_rows():
    context = Context({}, {})
    context.sampling = Decode({}, None, None)
    has_fp8 = backend.gpu_properties(None).generation > 8
    for store, rows in [("requires_grad_", (1, 64)), ("quantise", (1, 64)), *[("use_fp8", (64,))] * has_fp8]:
        linear = Linear(1024, [256], ["up"]).bfloat16().requires_grad_(False)
        linear.lora = Lora(1024, [Target("up", slice(0, 256), 16, 2.0)], Noise(), linear.weight)
        getattr(linear, store)()
        for count in rows:
            inputs = torch.zeros(count, 1024, dtype=torch.bfloat16)
            in_fp8 = fp8.empty_quantised(inputs, 1024) if linear.is_in_fp8 else None
            linear.taped_forward(fp8.Operand(inputs, in_fp8), context, Tape(records=False))


def launch_delta_net():
    """At Qwen3.5-4B's sizes: training, a prefill and a decoding step."""
    layer = DeltaNetSpec(64, DeltaSizes(16, 32, 128, 128), 4, NormSpec(1e-6)).build().bfloat16()
    inputs, rows = torch.zeros(4, 64, dtype=torch.bfloat16), torch.zeros(4, dtype=torch.int64)
    context = Context({}, {layer.spec: layer.plan(Layout((Segment(-1, 0, 4),)), inputs)})
    caches = {layer: LayerCache(None, None, Movable.of(torch.zeros(2, *layer.state_shape)))}
    with torch.no_grad():
        layer.taped_backward(layer.taped_forward(fp8.Operand(inputs), context, tape := Tape()), context, tape, True)
        for context.sampling in (Prefill(caches, rows, rows, rows), Decode(caches, rows, rows)):
            layer.taped_forward(fp8.Operand(inputs), context, Tape(records=False))


def launch_experts():
    """At Qwen3-30B-A3B's and gpt-oss's widths: in full, with LoRA, in FP8, and a decoding step."""

    def step(tokens, hidden, spec, rank=0, in_fp8=False):
        experts, tape = Experts(8, hidden, spec).bfloat16().requires_grad_(not rank), Tape(records=tokens > 1)
        for linear in (experts.gate_up_proj, experts.down_proj):
            if rank:
                linear.lora = ExpertLora(
                    8, linear.inputs, Target("", slice(0, linear.outputs), rank, 2.0), linear.weight
                )
            elif tokens > 1:
                attach_accumulator(linear.weight, Accumulator(torch.empty(linear.weight.shape)))
            if in_fp8:
                linear.use_fp8()
        inputs, chosen = torch.zeros(tokens, hidden, dtype=torch.bfloat16), torch.zeros(tokens, 4, dtype=torch.int64)
        with torch.no_grad():
            experts.taped_forward(inputs, chosen, chosen.float(), tape)
            if tape.records:
                experts.taped_backward(inputs, tape)

    qwen, gpt_oss = ExpertsSpec(768), ExpertsSpec(2880, ClampedGate(1.702, 7.0), bias=True, is_transposed=True)
    step(64, 2048, qwen)
    step(64, 2880, gpt_oss, rank=64)
    step(1, 2048, qwen, rank=16)
    if backend.gpu_properties(None).generation == 9:
        step(64, 2048, qwen, rank=16, in_fp8=True)


def launch_everything():
    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)

    def backward(*outputs):
        sum(each.sum() for each in outputs).backward()

    hidden, weight, targets = zeros(256, 1024), zeros(512, 1024), torch.zeros(256, dtype=torch.int64)
    backward(linear_cross_entropy(hidden, weight, targets))
    backward(*token_logprobs(hidden, weight, targets, zeros(512), softcap=30))
    for beta, softcap in ((0.0, None), (0.5, 30.0), (1.0, None)):
        teacher = Teacher(hidden.detach(), Logits(weight, None, softcap), beta)
        divergence_loss(Head(Logits(weight)), hidden, teacher, lambda values, _: values.sum())
    backward(*by_hand.norm(hidden, hidden, zeros(1024), 1e-6))
    backward(*by_hand.norm(zeros(4, 8192), None, zeros(8192), 1e-6))
    backward(by_hand.gate(zeros(4, 6144), "silu"), by_hand.gate(zeros(4, 6144), "gelu_tanh"))
    backward(FusedLayerNorm(1024).bfloat16()(hidden))
    dropout(hidden, targets, 5, 0.1)
    FourBitWeight([weight.detach()])()
    stack, groups = weight.detach().view(2, 256, 1024), Groups.of(targets[:, None], 2)
    nf4.dequantise(nf4.quantised(stack), stack, groups)
    mxfp4.dequantise(*(torch.zeros(2, 256 * count, dtype=torch.uint8) for count in (512, 32)), stack, groups)
    for head_dim in (128, 256):
        heads = [zeros(4, count, head_dim) for count in (8, 4, 4)]
        backward(packed_attention(*heads, Layout((Segment(-1, 0, 4),)), AttentionParams(0.1, 2, 50.0)))
    for params in (AttentionParams(1.0), AttentionParams(0.1, 2, 50.0)):
        heads = [zeros(4, count, 512) for count in (8, 1, 1)]
        backward(packed_attention(*heads, Layout((Segment(-1, 0, 4),)), params))
    heads = [zeros(4, count, 64) for count in (64, 8, 8)]  # gpt-oss
    backward(packed_attention(*heads, Layout((Segment(-1, 0, 4),)), AttentionParams(0.1, 128), zeros(64)))
    if backend.gpu_properties(None).generation == 9:
        launch_hoppers_own(zeros, backward)
    plan = ConvPlan.of(Layout((Segment(-1, 0, 4),)), 3, hidden.device)
    backward(gated_conv(zeros(4, 6144), zeros(2048, 3), None, plan))
    for gain in (None, zeros(128)):
        backward(*by_hand.rotated(zeros(4, 32, 128), torch.zeros(4, 128), 16, gain, gain, 1e-6))
    queries, gates = zeros(4, 8, 2, 256).unbind(2)
    for norm, rotation in ((HeadNorm(zeros(256), 1e-6, 1.0), torch.zeros(4, 64)), (HeadNorm(None, 1e-6), None)):
        backward(norm_and_rotate(queries, norm, rotation))
    backward(norm_and_rotate(queries, None, torch.zeros(4, 256)))
    backward(apply_gate(queries, gates, "sigmoid"), apply_gate(queries, gates, "gelu_tanh"))
    weights = zeros(4096).detach()
    for moments, master in ((weights, None), (weights.float(), weights.float())):
        state = State(weights.float(), moments, moments, master)
        adamw([TensorSlice("w", weights, 0, 0, True)], state)(Coefficients(torch.ones(()), *[0.5] * 6, 5))


if __name__ == "__main__":
    kernels = compile_only(int(sys.argv[1]))
    launch_everything()
    launch_decoding()
    launch_few_rows()
    launch_delta_net()
    launch_experts()
    for each in kernels.values():
        ptx = each.asm["ptx"]
        instructions = {"mma": "mma.sync" in ptx, "wgmma": "wgmma" in ptx, "tcgen05": "tcgen05.mma" in ptx}
        print(json.dumps({"name": each.name, "shared": each.metadata.shared} | instructions))
