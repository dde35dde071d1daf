"""Decides the weight of a router's load-balancing loss, for the decoder and the fallback alike."""

import logging
from typing import Any

from packtrain.errors import UsageError

logger = logging.getLogger(__name__)


def router_coefficient(name: str, text_config: Any, stated: float | None, option: float | None) -> float:
    """`stated` is the model's own, or None if it has no such loss. `option` is --router-aux-loss-coef."""
    if option is not None:
        if option and stated is None:
            raise UsageError(f"{name} has no router loss that can be set. Leave out --router-aux-loss-coef.")
        return option
    if stated and not getattr(text_config, "output_router_logits", True):
        logger.warning(
            "%s turns its router loss off (output_router_logits). --router-aux-loss-coef %s turns it on.", name, stated
        )
        return 0.0
    return stated or 0.0
