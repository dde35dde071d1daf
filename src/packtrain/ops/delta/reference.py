"""The reference implementation of the chunked delta rule, in plain torch, a chunk at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.ops.backend import widen
from packtrain.ops.delta.contract import CHUNK, Chunks, DeltaInputs, DeltaSizes, FinalStates
from packtrain.ops.delta.spans import Span


class ReferenceDelta(NamedTuple):
    """Its forward pass works under autograd, and its backward pass reruns it so."""

    spans: tuple[Span, ...]
    sizes: DeltaSizes

    def forward(self, inputs: DeltaInputs, finals: FinalStates | None = None) -> tuple[Tensor, Chunks]:
        lengths = [[min(CHUNK, stop - at) for at in range(first, stop, CHUNK)] for first, stop, _ in self.spans]
        by_head = (each.transpose(0, 1) for each in (*self.sizes.heads(widen(inputs.qkv)), *inputs[1:]))
        chunks = zip(*(each.split([length for own in lengths for length in own], 1) for each in by_head), strict=True)
        outputs, states = [], {-1: inputs.beta.new_zeros(self.sizes.state_shape)}
        for index, span in enumerate(self.spans):
            state = states[span.parent] if finals is None or finals.initial is None else finals.initial[index]
            for _ in lengths[index]:
                output, state = _chunk(state, *next(chunks))
                outputs.append(output.transpose(0, 1))
            states[index] = state
        if finals is not None:
            by_last_row = {span.stop - 1: states[index] for index, span in enumerate(self.spans)}
            finals.states[finals.slots] = torch.stack([by_last_row[row] for row in finals.last_rows.tolist()])
        return torch.cat(outputs).to(inputs.qkv.dtype), Chunks.empty(inputs)  # which are for the planner to count

    def backward(self, inputs: DeltaInputs, chunks: Chunks, grad: Tensor) -> DeltaInputs:
        with torch.enable_grad():
            leaves = DeltaInputs(*(each.detach().requires_grad_() for each in inputs))
            grads = torch.autograd.grad(self.forward(leaves)[0], leaves, grad)
        return DeltaInputs(*(each.contiguous() for each in grads))


def _chunk(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Tensors are [heads, tokens, ...]. Returns the outputs and the next state."""
    cumulative, beta = log_decay.cumsum(1)[..., None], beta[..., None]
    is_causal = torch.ones(keys.shape[1], keys.shape[1], dtype=torch.bool, device=keys.device).tril()
    between = (cumulative - cumulative.mT).masked_fill(~is_causal, -torch.inf).exp()
    errors = beta * (values - cumulative.exp() * (keys @ state))
    overlaps = beta * between * (keys @ keys.mT)
    updates = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    outputs = cumulative.exp() * (queries @ state) + (between * (queries @ keys.mT)) @ updates
    last = cumulative[:, -1:]
    return outputs, last.exp() * state + keys.mT @ ((last - cumulative).exp() * updates)
