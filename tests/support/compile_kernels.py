"""Compiles every kernel for a card that is not here, through the real launchers, and prints what each needs.

Run as `python -m tests.support.compile_kernels CAPABILITY`, in a process without Triton's interpreter.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from packtrain import linear_cross_entropy, token_logprobs
from packtrain.batch import Layout, Run
from packtrain.kernels import backend, fp8
from packtrain.kernels.adamw import Coefficients, Segment, State, adamw
from packtrain.kernels.attention import packed_attention
from packtrain.kernels.attention.contract import Heads, Scoring
from packtrain.kernels.attention.paged import Paged
from packtrain.kernels.gated import gated, gated_backward_, product_through_gate_
from packtrain.kernels.low_rank import up_backward
from packtrain.kernels.noise import dropout
from packtrain.kernels.norm import Gain, add_norm
from packtrain.kernels.product import LowRank, fp8_product, product
from packtrain.kernels.sampling import Draws, draw
from packtrain.models.four_bit import FourBitWeight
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
    backend.card = lambda device: backend.Card(capability // 10, 132)
    return compiled


def launch_hoppers_own(zeros, backward):
    for window in (None, 2):
        heads = [zeros(4, count, 128) for count in (8, 4, 4)]
        backward(packed_attention(*heads, Layout((Run(-1, 0, 4),)), Scoring(0.1, window)))
    rows, weight, low = (zeros(*shape).detach() for shape in ((128 * 132, 256), (256, 256), (128 * 132, 64)))
    values, scales = fp8.quantised(weight, torch.ones(256))
    add_norm(weight, None, Gain(weight[0], 1e-6), fp8.Operand.empty(weight, 256, rounded=True))
    gated(weight, "silu", fp8.Operand.empty(weight, 128, rounded=True))
    gated_backward_(weight, weight[:, :128], "silu", remake=True, fp8_scales=scales)
    product_through_gate_(zeros(256, 512).detach(), weight, weight, "gelu_tanh", remake=True)
    for rank in (3, 16, 32):
        up_backward(rows, low[:, :rank], weight[:, :rank], 2.0, low[:, :rank], weight.float())
    for source in (weight, values):
        fp8.transposed(source, scales, weight)
    for right, low_right in ((weight, weight[:64]), (weight.T, weight[:, :64].contiguous().T)):
        product(rows, right, LowRank(low, low_right))
        fp8_product(fp8.quantised(rows), values.T, scales, torch.bfloat16, LowRank(low, low_right))


def launch_decoding():
    numbers = torch.zeros(64, 64, dtype=torch.int64)
    for rows, head_dim, scoring in ((64, 128, Scoring(0.1)), (1, 256, Scoring(0.1, 2, 50.0))):
        qkv = torch.zeros(rows, 32, head_dim, dtype=torch.bfloat16)
        Paged(qkv, qkv, numbers[0, 0], numbers[:rows], numbers[0]).forward(Heads.within(qkv, 16), scoring)
    for limits in ((0, False), (64, True)):
        draw(torch.zeros(2, 151_936), Draws(torch.zeros(2, 4), numbers[0], numbers[0], *limits), tuned=True)


def launch_everything():
    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)

    def backward(*outputs):
        sum(each.sum() for each in outputs).backward()

    hidden, weight, targets = zeros(256, 1024), zeros(512, 1024), torch.zeros(256, dtype=torch.int64)
    backward(linear_cross_entropy(hidden, weight, targets))
    backward(*token_logprobs(hidden, weight, targets, zeros(512), softcap=30))
    backward(*by_hand.norm(hidden, hidden, zeros(1024), 1e-6))
    backward(*by_hand.norm(zeros(4, 8192), None, zeros(8192), 1e-6))
    backward(by_hand.gate(zeros(4, 6144), "silu"), by_hand.gate(zeros(4, 6144), "gelu_tanh"))
    dropout(hidden, targets, 5, 0.1)
    FourBitWeight([weight.detach()])()
    for head_dim in (128, 256):
        heads = [zeros(4, count, head_dim) for count in (8, 4, 4)]
        backward(packed_attention(*heads, Layout((Run(-1, 0, 4),)), Scoring(0.1, 2, 50.0)))
    if backend.card(None).generation == 9:
        launch_hoppers_own(zeros, backward)
    for gain in (None, zeros(128)):
        backward(*by_hand.rotated(zeros(4, 32, 128), torch.zeros(4, 128), 16, gain, gain, 1e-6))
    weights = zeros(4096).detach()
    for moments, master in ((weights, None), (weights.float(), weights.float())):
        state = State(weights.float(), moments, moments, master)
        adamw([Segment("w", weights, 0, 0, True)], state)(Coefficients(torch.ones(()), *[0.5] * 6, 5))


if __name__ == "__main__":
    kernels = compile_only(int(sys.argv[1]))
    launch_everything()
    launch_decoding()
    for each in kernels.values():
        ptx = each.asm["ptx"]
        print(
            json.dumps(
                {"name": each.name, "shared": each.metadata.shared, "mma": "mma.sync" in ptx, "wgmma": "wgmma" in ptx}
            )
        )
