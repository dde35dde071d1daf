"""What is compared with what. The rows of a group see the same batches."""

from typing import NamedTuple

from packtrain.tools.bench.options import SCRATCH_BUDGETS_MIB


class Comparison(NamedTuple):
    kind: str  # step, dpo, reward, distill, grpo, images, classify or loss
    workload: str  # its name among packtrain's, whose model it uses; classify makes its own
    groups: dict[str, list[str]]
    patience: float = 120  # seconds to wait for one result


# The engine's options, by the words in the name of one of packtrain's rows.
OWN_OPTIONS = {
    "packtrain": {},
    "fp8": {"fp8": True},
    "recomputing": {"recompute": "blocks"},
    "lora": {"lora_r": 16},
    "4bit": {"load_in_4bit": True},
}
CHANGING, EQUAL = "changing batches", "equal rows"  # Unsloth pads, so rows of one length are its best case
LOSS_SHAPES = {f"hidden {h:,}, vocabulary {v:,}": (h, v) for h, v in [(1024, 184_448), (4096, 128_256)]}

_OWN = ["packtrain", "packtrain+fp8"]
_RECOMPUTING = ["packtrain+recomputing", "packtrain+recomputing+fp8"]
_STEPS = {CHANGING: [*_OWN, "trl+compile", "trl+liger"], EQUAL: [*_OWN, "unsloth"]}
# Packed into one row, the peers would leak state across documents, or need a dense mask. So both get equal rows.
_UNPACKED_PEERS = {EQUAL: [*_OWN, "unsloth", "trl+compile"], CHANGING: _OWN}
_TRAINERS = ["packtrain", "trainer", "trainer+compile"]
_LOSSES = [*(f"packtrain+{budget}" for budget in SCRATCH_BUDGETS_MIB), "torch.compile", "trl", "liger", "cce", "eager"]


def _mixture(name):
    """sdpa has no sinks, so gpt-oss has eager attention or flex attention."""
    others = ["trl+compile+flex"] if name == "gpt-oss" else []
    return {EQUAL: [*_OWN, "unsloth", "trl+compile", *others, "trl"], CHANGING: _OWN}


COMPARISONS = {
    "notebook": Comparison("step", "notebook", _STEPS),
    "lora8b": Comparison("step", "lora8b", _STEPS),
    "lfm2": Comparison("step", "lfm2", {CHANGING: [*_OWN, "trl+compile"], EQUAL: [*_OWN, "unsloth"]}),
    # From cold caches, a peer compiles and autotunes these for minutes.
    **{name: Comparison("step", name, _UNPACKED_PEERS, patience=600) for name in ("hybrid", "hybrid4b", "gemma4")},
    **{name: Comparison("step", name, _mixture(name), patience=600) for name in ("moe", "moe-full", "gpt-oss")},
    "lora8b-recomputed": Comparison(
        "step",
        "lora8b",
        {
            EQUAL: [*_RECOMPUTING, "unsloth+checkpointing"],
            CHANGING: ["packtrain+recomputing", "packtrain+recomputing+4bit"],
        },
    ),
    "long": Comparison("step", "long", {"one document": [*_OWN, "trl+compile", "unsloth"]}),
    "short": Comparison("step", "short", _STEPS),
    "dpo": Comparison(
        "dpo", "notebook", {"real pairs": [*_OWN, "trl+liger", "trl+liger+grouped", "trl+liger+grouped+precomputed"]}
    ),
    "dpo-long-prompts": Comparison("dpo", "notebook", {"long prompts": [*_OWN, "trl+liger"]}),
    "reward": Comparison("reward", "notebook", {"real pairs": [*_OWN, "trl+liger+grouped", "trl+liger+grouped+tight"]}),
    "distill": Comparison(
        "distill", "notebook", {"real answers": [*_OWN, "trl+liger+grouped", "trl+liger+grouped+halved"]}, patience=300
    ),
    "grpo": Comparison(
        "grpo", "notebook", {"questions": ["packtrain", "packtrain+lora", "trl", "trl+flash", "trl+flash+continuous"]}
    ),
    "images": Comparison(
        "images",
        "hybrid4b",
        {method: [*_OWN, "unsloth", "trl+compile", "trl"] for method in ("sft", "dpo")},
        patience=600,
    ),
    "bert": Comparison("classify", "tiny", dict.fromkeys(("32 texts", "128 texts"), _TRAINERS), patience=600),
    "loss": Comparison("loss", "notebook", dict.fromkeys(LOSS_SHAPES, _LOSSES)),
}
# Each is a slower form of another peer in its comparison, so it runs only when asked for by name.
ON_REQUEST = {
    ("images", "trl"),
    ("step", "trl"),
    ("step", "trl+liger"),
    ("dpo", "trl+liger+grouped"),
    ("grpo", "trl+flash+continuous"),
}


def is_own(name):
    return name.startswith("packtrain")


def own_options(name):
    return {key: value for word in name.split("+") for key, value in OWN_OPTIONS[word].items()}
