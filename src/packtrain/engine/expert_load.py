"""The metrics of how evenly a step's tokens were spread over the experts."""

from torch import Tensor


def load_metrics(load: Tensor) -> dict[str, Tensor]:
    """`load` is [layers, experts]. Both metrics are means over the layers that counted any token."""
    counted = load.double()
    is_counted = counted.sum(1) > 0
    by_layer = {
        "expert_imbalance": counted.amax(1) / counted.mean(1),
        "idle_experts": (counted == 0).double().mean(1),
    }
    return {name: each.where(is_counted, 0).sum() / is_counted.sum().clamp(min=1) for name, each in by_layer.items()}
