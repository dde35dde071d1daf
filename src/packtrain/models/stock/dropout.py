"""Where a stock model keeps its rates of dropout."""

import re
from collections.abc import Iterator

from torch import nn

_NAMES = re.compile(r"dropout|pdrop|layerdrop|drop_prob")


def dropout_rates(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The path, the module and the attribute of each rate that is not zero."""
    for path, module in model.named_modules():
        for name, value in list(vars(module).items()):
            is_rate = name == "p" if isinstance(module, nn.Dropout) else _NAMES.search(name)
            if is_rate and isinstance(value, float) and value:
                yield f"{path}.{name}", module, name
