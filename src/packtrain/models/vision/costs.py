"""What the planner knows of a vision tower: an estimate from its widths, since its layers are not ours."""

from functools import cached_property
from typing import Any, NamedTuple

from packtrain.config.engine import EngineOptions
from packtrain.models.fallback.outline import sites_in
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.vision.loading import changes_tower, vision_spec


class TowerSizes(NamedTuple):
    parameters: int = 0  # with LoRA's
    trained: int = 0
    in_blocks: int = 0  # the weights that multiply each patch; the others multiply each token
    blocks: int = 0
    width: int = 0
    widest: int = 0  # the MLP's
    patches: int = 1  # for each token
    tile: int | None = None  # the patches that see each other, if that is not the whole image
    levels: int = 0  # of DeepStack

    def flops(self, tokens: float, tokens_in_image: float) -> float:
        """Of a forward pass."""
        attention = 2 * self.blocks * self.width * (self.tile or tokens_in_image * self.patches)
        return 2 * tokens * (self.patches * (self.in_blocks + attention) + self.parameters - self.in_blocks)

    def saved(self, tokens: float) -> float:
        """The elements that wait for the backward pass: each block's input, and a few around the blocks."""
        return tokens * self.patches * (self.blocks + 6) * self.width

    def transient(self, tokens: float) -> float:
        """The elements in use at the peak of a forward pass."""
        return tokens * self.patches * (2 * self.widest + 8 * self.width)


class TowerCosts:
    """Finds the sizes only when asked, since that imports transformers' layers, which a job on text is spared."""

    def __init__(self, source: ModelSpec, options: EngineOptions) -> None:
        self._source, self._options = source, options
        self.is_frozen = not changes_tower(source, options.vision_tower)

    @cached_property
    def sizes(self) -> TowerSizes:
        from packtrain.models.vision.tower import tower_outline

        source, mode = self._source, self._options.vision_tower
        if (spec := vision_spec(source)) is None:
            return TowerSizes()
        tower, _ = tower_outline(source.config, spec)
        counts = {name: each.numel() for name, each in tower.named_tensors()}
        sites = sites_in(tower.named_parts())
        if source.adapter is not None:
            ranks, whole = source.adapter.ranks, sum(counts.get(name, 0) for name in source.adapter.whole)
        else:
            ranks = dict.fromkeys(sites, self._options.lora_r or 0) if mode == "lora" else {}
            whole = sum(counts.values()) * (mode == "full")
        lora = sum(ranks.get(name, 0) * (site.inputs + site.columns.stop) for name, site in sites.items())
        vision: Any = source.config.vision_config
        width = _first(vision, "embed_dim", "hidden_size", "mm_embed_dim")
        is_numbered = {name: any(map(str.isdigit, name.split("."))) and "merger" not in name for name in counts}
        image_size, patch_size = _first(vision, "image_size"), _first(vision, "patch_size")
        tile = (image_size // patch_size) ** 2 if image_size and patch_size else None
        side = _first(vision, "spatial_merge_size", "pooling_kernel_size")
        side = side or _first(source.config, "scale_factor", "spatial_merge_size")
        in_image = _first(source.config, "mm_tokens_per_image", "image_seq_length")
        return TowerSizes(
            sum(counts.values()) + lora,
            whole + lora,
            sum(count for name, count in counts.items() if is_numbered[name]),
            _first(vision, "depth", "num_hidden_layers"),
            width,
            _first(vision, "intermediate_size") or 4 * width,
            side**2 or (max(tile // in_image, 1) if tile and in_image else 1),
            tile,
            spec.deepstack,
        )


def _first(config: Any, *keys: str) -> int:
    """Families name their sizes differently. 0 if it has none of these."""
    return next((value for key in keys if isinstance(value := getattr(config, key, None), int)), 0)
