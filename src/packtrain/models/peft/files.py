"""PEFT's two files. Each stored tensor is a LoRA matrix, the trained rows of some tokens, or a whole parameter."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from packtrain.config.engine import FourBitOptions
from packtrain.errors import UsageError, quoted
from packtrain.models.hf.hub import commit_of, config_file, fetch, fetch_weights
from packtrain.models.peft.record import DROPOUT, FOUR_BITS, BaseRecord, metadata_of
from packtrain.models.trainable import Site
from packtrain.storage.files import read_json, write_json
from packtrain.storage.tensor_files import TensorFiles

ADAPTER_CONFIG, ADAPTER_STEM = "adapter_config.json", "adapter_model"
DOWN, UP, ROWS = ".lora_A.weight", ".lora_B.weight", ".token_adapter.trainable_tokens_delta"
STACKS = "gate_up_proj", "down_proj"  # the parameters of a module `experts`, in the order in which PEFT wraps them
EXPERTS_VERSION = "0.19.1"  # the first PEFT that stores LoRA on experts as packtrain does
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
    task_type: Literal["CAUSAL_LM", "SEQ_CLS", "SEQ_2_SEQ_LM"] | None = "CAUSAL_LM"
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
    target_parameters: list[str] | None = None  # for weights that are in no linear module: experts, most routers
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    trainable_token_indices: TokenIds | dict[str, TokenIds] | None = None

    def targets_weight_of(self, module: str) -> bool:
        return _matches(weight_of(module), self.target_parameters)

    def pattern_key(self, module: str) -> str:
        """The name that PEFT matches with `alpha_pattern` and `rank_pattern`."""
        return weight_of(module) if self.targets_weight_of(module) else module

    def alpha(self, module: str) -> float:
        name = self.pattern_key(module)
        alphas = (alpha for key, alpha in self.alpha_pattern.items() if re.match(rf"(.*\.)?({key.pattern})$", name))
        return next(alphas, self.lora_alpha)

    def divisor(self, rank: int) -> float:
        return math.sqrt(rank) if self.use_rslora else rank

    def scale(self, module: str, rank: int) -> float:
        return self.alpha(module) / self.divisor(rank)

    def saves(self, parameter: str) -> bool:
        return is_within(parameter, self.modules_to_save or ())

    def unties(self, embeddings: str, head: str) -> bool:
        """Whether PEFT unties the embeddings and the head. It does by training a copy of a module to save."""
        return not self.ensure_weight_tying and (self.saves(embeddings) or self.saves(head))

    @property
    def metadata(self) -> dict[str, str]:
        """What the header of the tensors' file keeps: PEFT refuses dropout beside `target_parameters`."""
        return {DROPOUT: repr(self.lora_dropout)} if self.target_parameters and self.lora_dropout else {}

    def write(self, folder: Path) -> None:
        settings = self.model_dump(mode="json") | {"inference_mode": True}
        if self.target_parameters:
            settings |= {"lora_dropout": 0.0, "peft_version": EXPERTS_VERSION}
        else:
            del settings["target_parameters"]  # which older releases of PEFT do not know
        write_json(folder / ADAPTER_CONFIG, settings)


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
    """An adapter's config and tensors. The tensors are named as in the model, without PEFT's wrappers.

    PEFT stores the LoRA of a stack of experts under the name of their module, `experts`. If both stacks have LoRA, it
    wraps that module twice, and the first stack's is under `experts.base_layer`.
    """

    def __init__(self, name: str) -> None:
        path = fetch(name, ADAPTER_CONFIG)
        assert path is not None
        self.name, self.commit = name, commit_of(name, path)
        self.config, self._targets = _read_config(name, path)
        self.folder = fetch_weights(name, self.commit, ADAPTER_STEM)
        super().__init__(self.folder, ADAPTER_STEM)
        self.places = {
            re.sub(r"(\.token_adapter)?\.base_layer(?=\.\w+$)", "", key.removeprefix(_PREFIX)): place
            for key, place in self.places.items()
            if not re.search(r"\.(original_module|modules_to_save)\.", key)  # second copies
        }
        self._name_stacks()
        self._shown: dict[str, Callable[[], Tensor]] = {}  # by their keys in the file, the tensors that are converted
        self.ranks = {name.removesuffix(DOWN): self._rank(name) for name in self if name.endswith(DOWN)}
        self.token_ids = {name.removesuffix(ROWS): self._ids(name) for name in self if name.endswith(ROWS)}
        paired = {module + suffix for module in self.ranks for suffix in (DOWN, UP)}
        self.whole = [name for name in self if name not in paired and not name.endswith(ROWS)]
        if stray := next((name for name in self.whole if "lora_" in name), None):
            raise self.error(f"it has {stray}, and packtrain puts LoRA only on linear layers")
        if not self.ranks:
            raise self.error("it has no LoRA on a linear layer")
        self.metadata = metadata = metadata_of(next(iter(self.places.values())).path)
        self.record = BaseRecord.read(metadata, self.folder)
        if DROPOUT in metadata and not self.config.lora_dropout:
            if not re.fullmatch(r"0\.\d+|\d(\.\d+)?e-\d+", metadata[DROPOUT]):
                raise self.error(f"its header gives {quoted(metadata[DROPOUT])} as the dropout")
            self.config.lora_dropout = float(metadata[DROPOUT])
        self._new_names: Mapping[str, str] = {}

    def _name_stacks(self) -> None:
        for owner in [name.removesuffix(DOWN) for name in self if name.endswith(f".experts{DOWN}")]:
            stacks = [f"{owner}.{each}" for each in STACKS if self.config.targets_weight_of(f"{owner}.{each}")]
            for depth, stack in enumerate(reversed(stacks)):
                for kind in (DOWN, UP):
                    if place := self.places.pop(owner + ".base_layer" * depth + kind, None):
                        self.places[stack + kind] = place

    def show(
        self,
        module: str,
        places: Sequence[Any],
        shapes: Sequence[tuple[int, ...]],
        read: Callable[[], Sequence[Tensor]],
    ) -> None:
        """Shows what `read` returns as the A and B of a stack of experts, instead of the tensors at two `places`."""
        for index, (kind, place, shape) in enumerate(zip((DOWN, UP), places, shapes, strict=True)):
            self.places[module + kind] = place._replace(shape=shape)
            self._shown[place.name] = partial(lambda index: read()[index], index)
        self.ranks[module] = shapes[0][1]

    def __getitem__(self, name: str) -> Tensor:
        read = self._shown.get(self.places[name].name)
        return super().__getitem__(name) if read is None else read()

    def rename(self, modules: Mapping[str, str], saved: list[str]) -> None:
        """Renames the adapter for another model class. `modules` maps old names to new; `saved` are those to save.

        The settings then name each module in full, since a short name might also match a vision tower there.
        """
        config, self._new_names = self.config, modules
        alphas = {self.new_name(name): config.alpha(name) for name in self.ranks}
        bare = [self.new_name(name) for name in self.ranks if config.targets_weight_of(name)]
        self.ranks = {self.new_name(name): rank for name, rank in self.ranks.items()}
        self.token_ids = {self.new_name(name): ids for name, ids in self.token_ids.items()}
        self.whole = [self.new_name(name) for name in self.whole]
        self.rename_tensors(self)
        self.config = config.model_copy(update={"modules_to_save": saved or None})
        self.restate(alphas, bare)

    def restate(self, alphas: Mapping[str, float], bare: Collection[str]) -> None:
        """Makes the settings name each layer in full. PEFT is to reach the `bare` ones by their parameters."""
        modules = [name for name in self.ranks if name not in bare]
        self._targets = _Targets(target_modules=modules)
        settings = {
            **dict.fromkeys(("auto_mapping", "exclude_modules", "layers_pattern", "layers_to_transform")),
            "target_modules": modules,
            "target_parameters": list(map(weight_of, bare)) or None,
        }
        config = self.config.model_copy(update=settings)
        keys = {name: config.pattern_key(name) for name in self.ranks}
        patterns = {
            "alpha_pattern": {
                re.compile(keys[name]): alphas[name] for name in keys if alphas[name] != config.lora_alpha
            },
            "rank_pattern": {keys[name]: rank for name, rank in self.ranks.items() if rank != config.r},
        }
        self.config = config.model_copy(update=patterns)

    def forget(self, modules: Iterable[str]) -> None:
        """Leaves out what it holds of `modules` that the model lacks, as PEFT does."""
        prefixes = tuple(f"{module}." for module in modules)
        self.places = {name: place for name, place in self.places.items() if not name.startswith(prefixes)}
        self.ranks = {module: rank for module, rank in self.ranks.items() if module + DOWN in self.places}
        self.whole = [name for name in self.whole if name in self.places]
        self.token_ids = {module: ids for module, ids in self.token_ids.items() if module + ROWS in self.places}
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

    def check_against(self, sites: Mapping[str, Site], parameters: Iterable[str], ends: Sequence[str]) -> None:
        """Checks that the file holds what its config targets in this model. `ends` are the embeddings and the head.

        PEFT writes no other kind of file. It would start a missing LoRA anew, and ignore one that is not named.
        """
        lacking = {name for name in parameters if self.config.saves(name)} - self.keys()
        config = self.config
        for module in (*sites, *ends) if config.target_modules or config.target_parameters else ():
            by_weight = config.targets_weight_of(module)
            by_name = self._targets.include(module, is_end=module in ends) and not config.saves(f"{module}.")
            is_target = by_weight or (by_name and not is_stack(module))
            # Whether a module's name reaches a router depends on the releases of PEFT and transformers.
            is_optional = not by_weight and module in sites and sites[module].is_bare
            if is_target and not is_optional and module not in self.ranks:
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
    return adapter is not None and adapter.record.base_precision in FOUR_BITS


def is_stack(module: str) -> bool:
    """Whether that layer is a stack of experts, which is a parameter in transformers."""
    return module.endswith(tuple(f".experts.{each}" for each in STACKS))


def weight_of(module: str) -> str:
    return module if is_stack(module) else f"{module}.weight"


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
