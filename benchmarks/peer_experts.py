"""What `peer_step.py` does for transformers' mixtures of experts."""

import copy
from functools import partial
from statistics import fmean

import torch

EXPERT_PARAMETERS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def compile_experts_apart(blocks):
    """PEFT gives the experts a new class in each call, for which torch would compile them again.

    So it merges their LoRA outside any graph, and hands the weights to a compiled copy whose class stays.
    """
    original = blocks[0].mlp.experts.get_base_layer()
    names = [name for name, _ in original.named_parameters()]
    compiled = copy.deepcopy(original, {id(original.config): original.config}).to("meta")
    compiled.compile()

    def forward(experts, *arguments, **options):
        return torch.func.functional_call(
            compiled, {name: getattr(experts, name) for name in names}, arguments, options
        )

    for block in blocks:
        wrapper = block.mlp.experts
        wrapper.get_base_layer().forward = partial(forward, wrapper.get_base_layer())
        wrapper.forward = torch.compiler.disable(wrapper.forward)


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def expert_imbalance(model, batch):
    """As packtrain's metric of that name: the busiest expert's tokens over the mean, averaged over the layers."""
    ratios = []

    def note(router, inputs, outputs):
        load = outputs[-1].flatten().bincount(minlength=len(router.weight)).float()
        ratios.append((load.max() / load.mean()).item())

    hooks = [each.register_forward_hook(note) for each in model.modules() if type(each).__name__.endswith("Router")]
    model(**batch, use_cache=False)
    for hook in hooks:
        hook.remove()
    return fmean(ratios)
