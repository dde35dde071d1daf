"""A stock model that another thread can save. The one that trains writes each micro-batch's layout into its config."""

import copy
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packtrain.models.stock.model import StockModel


def at_rest(model: "StockModel") -> "StockModel":
    """The same modules and weights, with the config as it is between steps."""
    twin, stock = copy.copy(model), copy.copy(model.stock)
    stock.config = copy.deepcopy(stock.config)
    twin._modules = model._modules | {"stock": stock}
    return twin
