"""Imports transformers' `Auto` classes without its code for generating text.

Every config and tokenizer class imports `auto_factory`. That imports `GenerationMixin`, and with it torch's compiler,
DTensor, accelerate and scikit-learn, which take longer than torch itself. Yet only one function there uses the class,
and only on a model that comes with code of its own.
"""

import gc
import sys
from importlib import import_module
from typing import Any

from packtrain.models.collector import uncollected

_FACTORY = "transformers.models.auto.auto_factory"


def import_without_generation() -> None:
    """For a process that is ours. Whatever asks for the class afterwards gets the real one."""
    if _FACTORY in sys.modules or "transformers.generation.utils" in sys.modules:
        return
    with uncollected():  # modules are never garbage, and walking them takes a seventh of the import
        generation: Any = import_module("transformers.generation")  # which imports a name when it is first asked for
        generation.GenerationMixin = None
        try:
            factory: Any = import_module(_FACTORY)
        finally:
            del generation.GenerationMixin
        gc.freeze()
    add_mixin: Any = getattr(factory, "add_generation_mixin_to_remote_model", None)

    def import_and_add_mixin(model_class: type) -> Any:
        factory.GenerationMixin = generation.GenerationMixin
        return add_mixin(model_class)

    if add_mixin is None:  # a later transformers, whose use of the class is not known
        factory.GenerationMixin = generation.GenerationMixin
    else:
        factory.add_generation_mixin_to_remote_model = import_and_add_mixin
