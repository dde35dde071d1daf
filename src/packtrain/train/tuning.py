"""Applies the options of speed and memory to a loaded model."""

import logging

import torch

from packtrain.config import EngineOptions
from packtrain.errors import UsageError
from packtrain.kernels import backend, fp8
from packtrain.models.causal import CausalModel
from packtrain.models.decoder import Decoder
from packtrain.models.projection import Projection
from packtrain.parallel.ranks import Ranks
from packtrain.train.placement import device_name

logger = logging.getLogger(__name__)


def check_fp8(options: EngineOptions, device: torch.device, dtype: torch.dtype) -> None:
    """What can be known before the weights are loaded."""
    if not options.fp8:
        return
    if options.load_in_4bit:
        raise UsageError("--fp8 and --load-in-4bit are two forms of the same weights. Give only one.")
    if not backend.has_fp8(device):
        raise UsageError(f"The {device_name(device)} has no FP8, which needs an Ada or Hopper card. Leave out --fp8.")
    if device.type == "cuda" and dtype != torch.bfloat16:
        raise UsageError("--fp8 works beside bfloat16. Leave out --dtype.")


def tune(model: CausalModel, options: EngineOptions, dtype: torch.dtype, ranks: Ranks) -> None:
    model.set_recomputation(options.recomputed)
    model.head_scratch_bytes = options.head_scratch_mib and options.head_scratch_mib << 20
    if options.fp8:
        _use_fp8(model, is_sharded=ranks.shards.mesh is not None)
    can_replay = not ranks.cut_the_model and backend.is_tuned(model.device, dtype)
    if options.cuda_graphs and isinstance(model, Decoder) and can_replay:
        model.use_graphs()


def fp8_needs_decoder(name: str) -> UsageError:
    return UsageError(f"--fp8 needs packtrain's own decoder, and {name} runs on transformers' layers. Leave it out.")


def _use_fp8(model: CausalModel, *, is_sharded: bool) -> None:
    if not isinstance(model, Decoder):
        raise fp8_needs_decoder("this model")
    projections = [module for module in model.modules() if isinstance(module, Projection)]
    if odd := sum(not each.fits_fp8 for each in projections):
        logger.warning("%d linear layers stay out of FP8: their sizes are not multiples of %d.", odd, fp8.MULTIPLE)
    for each in projections:
        if each.fits_fp8:
            each.use_fp8(is_sharded=is_sharded)
