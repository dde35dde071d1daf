"""Applies the layout of the ranks, and the options of speed and memory, to a loaded model."""

import logging

import torch

from packtrain.config.engine import EngineOptions
from packtrain.errors import UsageError
from packtrain.kernels import backend, fp8
from packtrain.memory.task import Setup
from packtrain.models.causal import CausalModel
from packtrain.models.decoder import Decoder
from packtrain.models.projection import Projection
from packtrain.parallel.placing import place
from packtrain.parallel.ranks import Ranks
from packtrain.train.placement import device_name

logger = logging.getLogger(__name__)


def check_fp8(options: EngineOptions, device: torch.device, dtype: torch.dtype) -> None:
    """What can be known before the weights are loaded."""
    if options.fp8:
        is_bfloat16 = dtype == torch.bfloat16 or device.type != "cuda"
        check_fp8_settings(options, device_name(device), has_fp8=backend.has_fp8(device), is_bfloat16=is_bfloat16)


def check_fp8_settings(options: EngineOptions, card: str, *, has_fp8: bool, is_bfloat16: bool) -> None:
    if options.fp8 and options.load_in_4bit:
        raise UsageError("--fp8 and --load-in-4bit are two forms of the same weights. Give only one.")
    if options.fp8 and not has_fp8:
        raise UsageError(f"The {card} has no FP8, which needs an Ada or Hopper card. Leave out --fp8.")
    if options.fp8 and not is_bfloat16:
        raise UsageError("--fp8 works beside bfloat16. Leave out --dtype.")


def tune(model: CausalModel, options: EngineOptions, like: torch.Tensor, ranks: Ranks) -> None:
    """`like` gives the device and the type."""
    convert = _use_fp8 if options.fp8 else lambda _: None
    if ranks.cut_the_model:
        place(model, ranks, like, convert)
    else:
        convert(model)
    if options.fp8:
        _check_layers(model)


def set_up(model: CausalModel, setup: Setup, dtype: torch.dtype, ranks: Ranks) -> None:
    """It forgets any CUDA graphs, which hold the setup that they were captured with."""
    model.set_recomputation(setup.recompute)
    model.head_scratch_bytes = setup.head_scratch_mib and setup.head_scratch_mib << 20
    if isinstance(model, Decoder):
        model.use_graphs(setup.cuda_graphs and not ranks.cut_the_model and backend.is_tuned(model.device, dtype))


def fp8_needs_decoder(name: str) -> UsageError:
    return UsageError(f"--fp8 needs packtrain's own decoder, and {name} runs on transformers' layers. Leave it out.")


def _use_fp8(module: torch.nn.Module) -> None:
    for each in module.modules():
        if isinstance(each, Projection) and each.fits_fp8:
            each.use_fp8()


def _check_layers(model: CausalModel) -> None:
    if not isinstance(model, Decoder):
        raise fp8_needs_decoder("this model")
    if odd := sum(isinstance(each, Projection) and not each.fits_fp8 for each in model.modules()):
        logger.warning("%d linear layers stay out of FP8: their sizes are not multiples of %d.", odd, fp8.MULTIPLE)
