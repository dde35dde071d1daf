"""A step that changes nothing, taken once to learn which kernels the real ones need."""

import math

import torch

from packtrain.batch import Batch
from packtrain.kernels.backend import uses_triton
from packtrain.models.causal import CausalModel
from packtrain.models.decoder import Decoder
from packtrain.objectives.likelihood import CROSS_ENTROPY
from packtrain.train.gradients import Gradients
from packtrain.train.optimizer import AdamW


def compile_ahead(model: CausalModel, gradients: Gradients, optimizer: AdamW, batch: Batch, *, per_token: bool) -> None:
    """Only before any gradient is summed. A user's objective is not called, since it may count its calls."""
    if not (isinstance(model, Decoder) and batch.tokens.is_cuda and uses_triton(model.embed_tokens.weight)):
        return
    from packtrain.kernels.triton.together import compiled_together

    def loss(logprobs: torch.Tensor, span: slice) -> torch.Tensor:
        return CROSS_ENTROPY.sums(logprobs, batch.scored[span])["loss"]

    graphs, model.graphs = model.graphs, None  # a graph would lack the kernels that are skipped
    try:
        with compiled_together(model.device):
            outputs = model(batch, loss if per_token else None)
            (outputs.fused_loss if per_token else loss(outputs.logprobs, slice(None))).backward()
            optimizer.step(0.0, torch.full((), math.nan, device=model.device))
    finally:
        model.graphs = graphs
        gradients.clear()
