"""What a family makes of a config: the layers' specs, the ends, and the names in the checkpoint."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from packtrain.layers.block import UNNAMED, LayerSpec
from packtrain.layers.entry import EntrySpec, Table
from packtrain.layers.heads import ClassHead
from packtrain.layers.linear import Linear
from packtrain.layers.moe import MoeSpec
from packtrain.models.costs import sublayers_of
from packtrain.models.vision.spec import VisionSpec


@dataclass(frozen=True)
class Architecture:
    layers: tuple[LayerSpec, ...]
    embedding_scale: float = 1.0
    logit_softcap: float | None = None
    logit_divisor: float = 1.0
    prefix: str = "model"  # of the modules' names in transformers
    final_norm_name: str = "norm"
    # How a key in the files begins, and how the parameter's name does. The first match counts. None marks the tensors
    # that are not trained, and only copied to the result. A backbone that was saved alone has no prefix.
    key_prefixes: tuple[tuple[str, str | None], ...] = (("model.", "model."), ("lm_head.", "lm_head."), ("", "model."))
    key_infixes: tuple[tuple[str, str], ...] = ()  # likewise for a part in the middle
    unused: tuple[str, ...] = ()  # modules under `prefix` that files and adapters may hold, but the model never reads
    expert_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # where files hold each expert apart
    has_router_loss: bool = False  # in transformers, under the config's `router_aux_loss_coef`
    entry: EntrySpec | None = None
    read_as_padding: tuple[int, ...] = ()  # tokens that are looked up as the padding token, such as an image's place
    vision: VisionSpec | None = None

    @property
    def tables(self) -> tuple[Table, ...]:
        return () if self.entry is None else self.entry.tables

    @property
    def has_experts(self) -> bool:
        return any(isinstance(branch.sublayer, MoeSpec) for layer in self.layers for branch in layer.branches)

    def stored_path(self, path: str) -> str:
        """The name in transformers of what has that path in the decoder."""
        named = (part for part in path.split(".") if not part.startswith(UNNAMED) and part != "entry")
        return ".".join([self.prefix, *named])

    @property
    def end_names(self) -> tuple[str, str]:
        """Those of the embeddings and of the language-model head."""
        return f"{self.prefix}.embed_tokens", "lm_head"

    def keys_by_name(self, keys: Iterable[str]) -> dict[str, str]:
        return {name: key for key in keys if (name := self.name_of(key)) is not None}

    def obstacle_in(self, adapter: Collection[str]) -> str | None:
        """What keeps a stored adapter off the decoder, given the names of its tensors."""
        if any(self.name_of(name) is None and not (self.vision and self.vision.holds(name)) for name in adapter):
            return "an adapter on a part that reads neither text nor images"
        for index, layer in enumerate(self.layers):
            for branch, sublayer in zip(layer.branches, sublayers_of(layer), strict=True):
                for path, module in sublayer.named_modules(prefix=f"layers.{index}.{branch.name}"):
                    owner = self.stored_path(path.rpartition(".")[0])
                    names = module.slices if isinstance(module, Linear) else ()
                    if len({f"{owner}.{name}.weight" in adapter for name in names}) > 1:
                        return "an adapter that holds part of a fused matmul in full"
        return None

    def name_of(self, key: str) -> str | None:
        """The name of the parameter that the files store under `key`."""
        if key == f"{ClassHead.stored_as}.weight":
            return key
        old, new = next((pair for pair in self.key_prefixes if key.startswith(pair[0])), ("", ""))
        is_unused = new is None or key.endswith("rotary_emb.inv_freq")  # old exports hold the rotary frequencies
        name = f"{new}{key.removeprefix(old)}"
        for infixes in self.key_infixes:
            name = name.replace(*infixes)
        return None if is_unused or name.startswith(tuple(f"{self.prefix}.{each}." for each in self.unused)) else name
