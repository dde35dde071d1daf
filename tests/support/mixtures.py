"""The native mixtures of experts as tiny models, and transformers' view of their routing."""

import torch

from tests.support import oracle, tiny

ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.7}
# transformers' grouped matmul takes bf16 only at multiples of 8.
_WIDTH = {"moe_intermediate_size": 24}
FAMILIES = {
    "qwen3_moe": _WIDTH,
    "qwen3_5_moe_text": _WIDTH | tiny.CALM_DELTA_NET,
    "mixtral": {},
    "gpt_oss": {},
    "glm4_moe": _WIDTH | {"num_hidden_layers": 3},
    "gemma4_text": tiny.GEMMA_4_EXPERTS | _WIDTH,
}
WITH_ROUTER_LOSS = ("qwen3_moe", "qwen3_5_moe_text", "mixtral", "gpt_oss")


def settings(family, *, router_loss=True):
    """With the router loss on, if the family has one."""
    return FAMILIES[family] | (ROUTER_LOSS if router_loss and family in WITH_ROUTER_LOSS else {})


def save_model(folder, family, *, router_loss=True, **overrides):
    return tiny.save_model(folder, family, **settings(family, router_loss=router_loss) | overrides)


def routers_of(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


@torch.no_grad()
def expert_load(model, examples):
    """[routers, experts]: the tokens that transformers sends to each, a sequence at a time."""
    load = dict.fromkeys(routers_of(model), 0)

    def count(router, _, outputs):
        scores, _, chosen = outputs
        load[router] = load[router] + chosen.flatten().bincount(minlength=scores.shape[-1])

    hooks = [router.register_forward_hook(count) for router in load]
    oracle.logprobs(model, examples)
    for hook in hooks:
        hook.remove()
    return torch.stack([*load.values()])
