"""PEFT's two files. Each stored tensor is a LoRA matrix, the trained rows of some tokens, or a whole parameter."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from packtrain.config.engine import FourBitOptions
from packtrain.errors import UsageError, quoted
from packtrain.models.hf.hub import commit_of, config_file, fetch, fetch_weights
from packtrain.models.peft.record import BaseRecord
from packtrain.storage.files import read_json, write_json
from packtrain.storage.tensor_files import TensorFiles

ADAPTER_CONFIG, ADAPTER_STEM = "adapter_config.json", "adapter_model"
DOWN, UP, ROWS = ".lora_A.weight", ".lora_B.weight", ".token_adapter.trainable_tokens_delta"
_PREFIX = "base_model.model."
# Settings that only choose the layers or their initial values, both of which the stored tensors show.
_SPENT = {
    *("auto_mapping", "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern"),
    *("layers_to_transform", "megatron_core", "peft_version", "qalora_group_size", "rank_pattern"),
    *("astra_config", "corda_config", "lora_ga_config"),  # left over when PEFT converts those to plain LoRA
}
_TIED_BY_PEFT = ("embed_tokens", "lm_head")  # under any other name, it ignores `ensure_weight_tying`

TokenIds = list[Annotated[int, Field(ge=0, lt=2**24)]]


class AdapterConfig(BaseModel):
    """What packtrain implements of PEFT's `LoraConfig`. Any other setting must be off."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: Literal["LORA"] = "LORA"
    task_type: Literal["CAUSAL_LM"] | None = "CAUSAL_LM"
    base_model_name_or_path: str = Field(min_length=1)
    revision: Literal["main"] | None = None
    r: int = Field(8, ge=1)
    lora_alpha: int | float = 8
    alpha_pattern: dict[re.Pattern[str], float] = {}
    use_rslora: bool = False
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    bias: Literal["none"] = "none"
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal", "nora"] = True  # others do more
    target_modules: list[str] | str | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    trainable_token_indices: TokenIds | dict[str, TokenIds] | None = None

    def alpha(self, module: str) -> float:
        alphas = (alpha for key, alpha in self.alpha_pattern.items() if re.match(rf"(.*\.)?({key.pattern})$", module))
        return next(alphas, self.lora_alpha)

    def scale(self, module: str, rank: int) -> float:
        return self.alpha(module) / (math.sqrt(rank) if self.use_rslora else rank)

    def saves(self, parameter: str) -> bool:
        return is_within(parameter, self.modules_to_save or ())

    def unties(self, embeddings: str, head: str) -> bool:
        """Whether PEFT unties the embeddings and the head. It does by training a copy of a module to save."""
        return not self.ensure_weight_tying and (self.saves(embeddings) or self.saves(head))

    def write(self, folder: Path) -> None:
        write_json(folder / ADAPTER_CONFIG, self.model_dump(mode="json") | {"inference_mode": True})


class _Targets(BaseModel):
    """The settings by which PEFT chooses layers. A list holds suffixes of names, and a string is a regex."""

    target_modules: list[str] | re.Pattern[str] | None = None
    exclude_modules: list[str] | re.Pattern[str] | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[re.Pattern[str]] | re.Pattern[str] | None = None  # what stands before a block's number

    def include(self, module: str, *, is_end: bool = False) -> bool:
        targets, blocks = self.target_modules, self.layers_to_transform
        if _matches(module, self.exclude_modules):
            return False
        if isinstance(targets, re.Pattern):
            return not is_end if targets.pattern.lower() == "all-linear" else _matches(module, targets)
        if not _matches(module, targets):
            return False
        if blocks is None or blocks == [] or module in (targets or ()):
            return True
        return self._block_of(module) in (blocks if isinstance(blocks, list) else [blocks])

    def _block_of(self, module: str) -> int | None:
        given = self.layers_pattern if isinstance(self.layers_pattern, list) else [self.layers_pattern]
        names = [rf"(?:^|\.){each.pattern}" for each in given if each and each.pattern] or [r"\.[^.]*"]
        found = (re.search(rf"{name}\.(?P<block>\d+)\.", module) for name in names)
        return next((int(each["block"]) for each in found if each and each["block"]), None)


class StoredAdapter(TensorFiles):
    """An adapter's config and tensors. The tensors are named as in the model, without PEFT's wrappers."""

    def __init__(self, name: str) -> None:
        path = fetch(name, ADAPTER_CONFIG)
        assert path is not None
        self.name, self.commit = name, commit_of(name, path)
        self.config, self._targets = _read_config(name, path)
        self.folder = fetch_weights(name, self.commit, ADAPTER_STEM)
        super().__init__(self.folder, ADAPTER_STEM)
        self.places = {
            key.removeprefix(_PREFIX).replace(".token_adapter.base_layer.", ".").replace(".base_layer.", "."): place
            for key, place in self.places.items()
            if not re.search(r"\.(original_module|modules_to_save)\.", key)  # second copies
        }
        self.ranks = {name.removesuffix(DOWN): self._rank(name) for name in self if name.endswith(DOWN)}
        self.token_ids = {name.removesuffix(ROWS): self._ids(name) for name in self if name.endswith(ROWS)}
        paired = {module + suffix for module in self.ranks for suffix in (DOWN, UP)}
        self.whole = [name for name in self if name not in paired and not name.endswith(ROWS)]
        if stray := next((name for name in self.whole if "lora_" in name), None):
            raise self.error(f"it has {stray}, and packtrain puts LoRA only on linear layers")
        if not self.ranks:
            raise self.error("it has no LoRA on a linear layer")
        self.record = BaseRecord.read(next(iter(self.places.values())).path, self.folder)
        self._new_names: Mapping[str, str] = {}

    def rename(self, modules: Mapping[str, str], saved: list[str]) -> None:
        """Renames the adapter for another model class. `modules` maps old names to new; `saved` are those to save.

        The settings then name each module in full, since a short name might also match a vision tower there.
        """
        config, self._new_names = self.config, modules
        alphas = {re.compile(modules[name]): config.alpha(name) for name in self.ranks}
        self.ranks = {modules[name]: rank for name, rank in self.ranks.items()}
        self.token_ids = {self.new_name(name): ids for name, ids in self.token_ids.items()}
        self.whole = [self.new_name(name) for name in self.whole]
        self.rename_tensors(self)
        self._targets = _Targets(target_modules=list(self.ranks))
        settings = {
            **dict.fromkeys(("auto_mapping", "exclude_modules", "layers_pattern", "layers_to_transform")),
            "target_modules": list(self.ranks),
            "modules_to_save": saved or None,
            "alpha_pattern": {pattern: alpha for pattern, alpha in alphas.items() if alpha != config.lora_alpha},
            "rank_pattern": {name: rank for name, rank in self.ranks.items() if rank != config.r},
        }
        self.config = config.model_copy(update=settings)

    def forget(self, modules: Iterable[str]) -> None:
        """Leaves out what it holds of `modules` that the model lacks, as PEFT does."""
        prefixes = tuple(f"{module}." for module in modules)
        self.places = {name: place for name, place in self.places.items() if not name.startswith(prefixes)}
        self.ranks = {module: rank for module, rank in self.ranks.items() if module + DOWN in self.places}
        self.whole = [name for name in self.whole if name in self.places]
        if not self.ranks:
            raise self.error("it has LoRA only on layers that the model does not use")

    def rename_tensors(self, files: TensorFiles) -> None:
        """Gives the adapter's new names to `files` that were saved with it, such as the optimizer's state."""
        files.places = {self.new_name(name): place for name, place in files.places.items()}

    def new_name(self, name: str) -> str:
        """The name, after `rename`, of a module or of a tensor in one."""
        module = name
        while module and module not in self._new_names:
            module = module.rpartition(".")[0]
        return self._new_names.get(module, "") + name.removeprefix(module)

    def check_against(self, layers: Iterable[str], parameters: Iterable[str], ends: Sequence[str]) -> None:
        """Checks that the file holds what its config targets in this model. `ends` are the embeddings and the head.

        PEFT writes no other kind of file. It would start a missing LoRA anew, and ignore one that is not named.
        """
        lacking = {name for name in parameters if self.config.saves(name)} - self.keys()
        for module in (*layers, *ends) if self.config.target_modules else ():
            is_target = self._targets.include(module, is_end=module in ends) and not self.config.saves(f"{module}.")
            if is_target and module not in self.ranks:
                lacking.add(module + DOWN)
            elif module in self.ranks and not is_target:
                raise UsageError(
                    f"The adapter {self.name} has LoRA on {module}, which its {ADAPTER_CONFIG} does not target, so "
                    "PEFT would ignore it. Correct target_modules there."
                )
        if lacking:
            raise UsageError(
                f"The adapter {self.name} lacks {min(lacking)}, which its {ADAPTER_CONFIG} calls for. Restore it "
                f"from a copy, and check that it belongs to {self.config.base_model_name_or_path}. If it was left out "
                "on purpose, correct target_modules or modules_to_save there."
            )

    def config_for(self, embeddings: str, head: str) -> AdapterConfig:
        """The config as PEFT applied it: it ignores `ensure_weight_tying` for some names, and then stores one table."""
        config = self.config
        is_honoured = any(name.rpartition(".")[2] in _TIED_BY_PEFT for name in config.modules_to_save or ())
        is_parted = any(config.saves(one) and other not in self for one, other in permutations((embeddings, head)))
        return config.model_copy(update={"ensure_weight_tying": False}) if is_parted and not is_honoured else config

    def error(self, problem: str) -> UsageError:
        return UsageError(
            f"The adapter {self.name} cannot be used: {problem}. Check that it belongs to "
            f"{self.config.base_model_name_or_path}; if so, merge it with PEFT, and give the merged model."
        )

    def _rank(self, name: str) -> int:
        down, up = self.places[name].shape, self.places.get(name.removesuffix(DOWN) + UP)
        if up is None or len(down) != 2 or up.shape[1:] != down[:1] or not down[0]:
            raise self.error(f"{name} has no fitting lora_B")
        return down[0]

    def _ids(self, name: str) -> list[int]:
        ids, module = self.config.trainable_token_indices, name.removesuffix(ROWS)
        if isinstance(ids, dict):
            ids = next((some for key, some in ids.items() if ends_with(module, key)), None)
        if not ids or self.places[name].shape[:1] != (len(set(ids)),) or len(set(ids)) < len(ids):
            raise self.error(f"trainable_token_indices does not describe {name}")
        return ids

    def find_base(self) -> str:
        """A relative path is tried from the working folder, as PEFT does, and then from the adapter's."""
        base = self.config.base_model_name_or_path
        if not Path(base).is_dir() and (self.folder / base).is_dir():
            base = str(self.folder / base)
        try:
            config_file(base)
        except UsageError as error:
            raise UsageError(
                f"{self.name} is an adapter, and its base model is missing. {error} If it has moved, correct "
                f"base_model_name_or_path in {self.folder / ADAPTER_CONFIG}."
            ) from error
        return base


def loads_in_four_bits(options: FourBitOptions, adapter: StoredAdapter | None) -> bool:
    """By default an adapter runs on the base as it was trained, since it has learnt to make up for the rounding."""
    if options.load_in_4bit is not None:
        return options.load_in_4bit
    return adapter is not None and adapter.record.base_precision == "4bit"


def ends_with(module: str, ending: str) -> bool:
    return f".{module}".endswith(f".{ending}")


def is_within(parameter: str, modules: Iterable[str]) -> bool:
    """Whether the parameter lies in one of the `modules`, which are suffixes of module names."""
    return any(f".{module}." in f".{parameter}" for module in modules)


def _matches(module: str, names: list[str] | re.Pattern[str] | None) -> bool:
    if isinstance(names, re.Pattern):
        return names.fullmatch(module) is not None
    return any(ends_with(module, ending) for ending in names or ())


def _read_config(name: str, path: Path) -> tuple[AdapterConfig, _Targets]:
    if any(path.parent.glob("model*.safetensors")):
        raise UsageError(f"{name} holds both a model and an adapter, which may be merged into it. Move one elsewhere.")
    written = read_json(path)
    if not written.get("base_model_name_or_path"):
        raise UsageError(f"{path} does not name its base model. Set base_model_name_or_path there.")
    try:
        config, targets = AdapterConfig.model_validate(written), _Targets.model_validate(written)
        key = next((key for key, value in (config.model_extra or {}).items() if value and key not in _SPENT), None)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
    if key is not None:
        raise UsageError(
            f"{path} sets {key} to {quoted(written[key])}, which packtrain does not implement. Merge the adapter with "
            "PEFT, and give the merged model."
        )
    return config, targets


def key_of(name: str, *, has_rows: bool) -> str:
    """PEFT's name for a tensor, in a module that may have trained rows."""
    module, _, kind = name.rpartition(".")
    return _PREFIX + (f"{module}.token_adapter.base_layer.{kind}" if has_rows else name)
