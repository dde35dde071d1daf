"""What the fork server of `warm.py` imports: all that a rank would, so that its forks import next to nothing."""

import gc
from importlib import import_module

MODULES = (
    "packtrain.cli.main",
    "packtrain.methods.dpo.method",
    "packtrain.methods.rl.method",
    "packtrain.methods.sft.method",
    "pytest",
    "tests.support.tiny",
    "tests.support.warm",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.run",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)

gc.disable()
for name in MODULES:
    import_module(name)
gc.freeze()  # or each fork's first collection would copy every page
gc.enable()
