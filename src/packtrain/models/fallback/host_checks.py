"""Lets a model on the CPU call GPU-only kernels.

A model that will be sharded is checked on the CPU, since it may not fit on one GPU. But where `fla`, `causal_conv1d` or
`mamba_ssm` is installed, transformers calls it whatever the device. The layers that may do so are therefore copied to
the GPU for each call, one at a time.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint


@contextmanager
def recurrent_layers_on(device: torch.device, model: nn.Module) -> Iterator[None]:
    """Runs the model's recurrent layers on `device` while inside. They are recognised by their short convolution."""
    layers = [each for each in model.modules() if any(isinstance(child, nn.Conv1d) for child in each.children())]
    layers = [layer for layer in layers if "forward" not in vars(layer)]
    for layer in layers:
        # Recomputed, or autograd would keep every layer's weights on the GPU until the backward pass.
        run = partial(_run_on, device, layer)
        layer.forward = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _run_on(device: torch.device, layer: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    """Runs the layer's own `forward` on the device, with a temporary copy of its weights."""
    unpatched = copy.copy(layer)
    del unpatched.forward
    weights = dict(layer.named_parameters()) | dict(layer.named_buffers())
    outputs = functional_call(unpatched, *moved((weights, arguments, keywords), device))
    return moved(outputs, torch.device("cpu"))


def moved(values: Any, device: torch.device) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), values)
