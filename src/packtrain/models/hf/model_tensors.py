"""The tensors in a model's files, under the decoder's names. Experts that are stored one by one appear stacked."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from packtrain.errors import UsageError
from packtrain.models.families.architecture import Architecture
from packtrain.models.hf.file_layout import Conversion
from packtrain.storage.tensor_files import Chunked, TensorFiles

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,5})\.(\w+)\.weight")
Stack = Sequence[Sequence[str]]  # for each expert, the keys of the matrices that lie one above the other


class ModelTensors(Mapping[str, Tensor]):
    def __init__(self, files: TensorFiles, architecture: Architecture) -> None:
        self.files = files
        self.carried = [key for key in files if architecture.name_of(key) is None]  # which the model does not use
        self.plain: dict[str, str] = {}  # by name, the key of each tensor that is stored as the model holds it
        gate, up, down = architecture.expert_names
        parts_of = {"gate_up_proj": (gate, up), "down_proj": (down,)}
        found: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
        for name, key in architecture.keys_by_name(files).items():
            if (match := _ONE_EXPERT.fullmatch(name)) and match[3] in architecture.expert_names:
                stack = "down_proj" if match[3] == down else "gate_up_proj"
                found[f"{match[1]}.{stack}"][int(match[2]), match[3]] = key
            else:
                self.plain[name] = key
        self.stacks = {name: self._stack(keys, parts_of[name.rpartition(".")[2]]) for name, keys in found.items()}

    def _stack(self, keys: Mapping[tuple[int, str], str], parts: Sequence[str]) -> Stack:
        count, first = max(keys)[0] + 1, self.files.places[keys[min(keys)]]
        for expert, part in product(range(count), parts):
            place = self.files.places.get(keys.get((expert, part), ""))
            if place is None:
                problem = f"expert {expert}'s {part} is missing"
            elif len(place.shape) != 2 or place.shape != first.shape or not place.dtype.is_floating_point:
                problem = f"{place.name} is {place.dtype} {list(place.shape)}"
            else:
                continue
            raise UsageError(
                f"{first.path.parent}: beside {first.name} of shape {list(first.shape)}, {problem}. "
                "Restore the weights from a copy."
            )
        return [[keys[expert, part] for part in parts] for expert in range(count)]

    def chunked(self, name: str) -> Chunked:
        if name not in self.stacks:
            return self.files.chunked(self.plain[name])
        stack = self.stacks[name]
        (height, width), dtype, _ = self.files.chunked(stack[0][0])

        def rows(span: slice) -> Tensor:
            matrices = [self.files.chunked(key).rows(slice(None)) for keys in stack[span] for key in keys]
            return torch.cat(matrices).view(-1, height * len(stack[0]), width)

        return Chunked((len(stack), height * len(stack[0]), width), dtype, rows)

    def conversion(self, name: str) -> Conversion:
        """How to store that tensor as these files do."""
        if name in self.stacks:
            return Conversion([name], partial(_unstacked, name, self.stacks[name]))
        return Conversion.renaming(name, [self.plain[name]], is_scalar=not self.chunked(name).shape)

    def __getitem__(self, name: str) -> Tensor:
        return self.chunked(name).whole() if name in self.stacks else self.files[self.plain[name]]

    def __contains__(self, name: object) -> bool:
        return name in self.plain or name in self.stacks

    def __iter__(self) -> Iterator[str]:
        return iter(self.plain | self.stacks)

    def __len__(self) -> int:
        return len(self.plain) + len(self.stacks)


def _unstacked(name: str, stack: Stack, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    experts = zip(stack, tensors[name], strict=True)
    return {key: part for keys, expert in experts for key, part in zip(keys, expert.chunk(len(keys)), strict=True)}
