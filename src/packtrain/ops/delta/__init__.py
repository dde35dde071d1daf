"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024) over a prefix tree.

Each head holds a state S [key_dim, value_dim], a linear map from keys to values. A token decays the state, corrects
what it predicts for the token's key, and reads it with its query:

    S = exp(log_decay) * S;    update = beta * (value - key @ S);    S += outer(key, update);    output = query @ S

Token by token that leaves the tensor cores idle, so training takes a chunk of tokens at a time. With the state S at the
chunk's start, `decay` each token's decay since then, and `between[i, j]` the decay from token j to a later token i:

    errors = beta * (values - decay * keys @ S)                 what each update would be, were it the only one
    T = inverse(I + below_diagonal(beta * between * keys @ keys.T))
    updates = T @ errors                                        each corrected for those before it
    outputs = decay * queries @ S + (between * queries @ keys.T) @ updates
    next S = decay[-1] * S + keys.T @ (between[-1] * updates)

T does not depend on the state, so all chunks find theirs at once. Only S passes from chunk to chunk. No chunk crosses a
document's end or a fork (`spans.py`): a document starts from zeros, and a branch from the state at its fork.
"""

import logging
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.ops.delta.contract import DeltaInputs, DeltaKernel, DeltaSizes, FinalStates
from packtrain.ops.delta.reference import ReferenceDelta
from packtrain.ops.delta.spans import Span
from packtrain.ops.delta.tree import TreeDelta

logger = logging.getLogger(__name__)

_PROBE = (Span(0, 100, -1), Span(100, 300, 0), Span(300, 370, 0), Span(370, 512, -1))
_MOST_ERROR = 0.03  # rounding to bf16 gives under 0.01


@cache
def kernels_are_right(sizes: DeltaSizes, dtype: torch.dtype, device: torch.device) -> bool:
    """Compares the kernels with the reference once, on this GPU and at these sizes.

    Releases of Triton and ptxas have miscompiled chains of small matmuls like these, for some GPUs and tile sizes only.
    """
    from packtrain.ops.triton.parallel_compile import compiled_together

    kernel = TreeDelta.plan(_PROBE, sizes, device)
    if device.type == "cuda":
        with compiled_together(device):
            _probe(kernel, sizes, dtype, device)
    pairs = zip(*(_probe(each, sizes, dtype, device) for each in (kernel, ReferenceDelta(_PROBE, sizes))), strict=True)
    if all((ours.float() - theirs).norm() <= _MOST_ERROR * theirs.float().norm() for ours, theirs in pairs):
        return True
    logger.warning(
        "Triton compiles the delta rule's kernels wrongly for this GPU, so it runs in plain torch, which is far "
        "slower. Another version of torch, with its Triton, may mend that."
    )
    return False


@torch.inference_mode(False)
@torch.no_grad()
def _probe(kernel: DeltaKernel, sizes: DeltaSizes, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """The results of every kernel on fixed inputs."""
    generator, tokens = torch.Generator(device).manual_seed(0), _PROBE[-1].stop

    def normal(*shape: int) -> Tensor:
        return torch.randn(tokens, *shape, generator=generator, device=device)

    queries_and_keys = functional.normalize(normal(2 * sizes.num_key_heads, sizes.key_dim), dim=2).flatten(1)
    qkv = torch.cat([queries_and_keys, normal(sizes.widths[2])], 1).to(dtype)
    inputs = DeltaInputs(qkv, -normal(sizes.num_value_heads).abs() / 32, normal(sizes.num_value_heads).sigmoid())
    states = inputs.beta.new_zeros(1, *sizes.state_shape)
    prefilled, _ = kernel.forward(inputs, FinalStates(states, *torch.tensor([[0], [tokens - 1]], device=device)))
    outputs, chunks = kernel.forward(inputs)
    grad_qkv, *grad_gates = kernel.backward(inputs, chunks, normal(sizes.num_value_heads, sizes.value_dim).to(dtype))
    return [prefilled, states, outputs, *grad_qkv.split(sizes.widths, 1), *grad_gates]
