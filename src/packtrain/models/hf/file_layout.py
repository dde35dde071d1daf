"""How a model's tensors lie in the files of its base, so that a result is saved in the same form."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import functional

from packtrain.models.hf.weight_files import WeightFiles
from packtrain.storage.tensor_files import Chunked


def is_token_table(key: str, shape: Sequence[int], vocabulary: int) -> bool:
    """A multi-token head may have embeddings and a head of its own, as DeepSeek's and GLM's do."""
    return key.endswith(("embed_tokens.weight", "head.weight")) and len(shape) == 2 and shape[0] == vocabulary


@dataclass
class Conversion:
    """Makes some of the files' tensors from some of the model's, such as one for each expert from a fused one."""

    names: Sequence[str]  # the model's
    convert: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
    outlines: dict[str, Tensor] = field(default_factory=dict)  # the results on the meta device, from the first save on

    @classmethod
    def renaming(cls, name: str, keys: Sequence[str], *, is_scalar: bool = False) -> "Conversion":
        """Files may hold a tied tensor under several keys. The decoder holds a scalar with the shape [1]."""
        return cls([name], lambda tensors: dict.fromkeys(keys, tensors[name][0] if is_scalar else tensors[name]))


class FileLayout:
    """The conversions of the tensors that are trained, and the values of those that are only carried over."""

    def __init__(self, conversions: Iterable[Conversion], files: WeightFiles, carried: Iterable[str]) -> None:
        self.conversions = list(conversions)
        self.carried: dict[str, Tensor] = {}  # from `leave_files` on
        # A mapping outlasts its file. A quantised file is no checkpoint, so it stays, and can be read later.
        self._in_files = {key: files.dequantised.get(key) or Chunked.of(files[key]) for key in carried}

    def stop_carrying(self, keys: Mapping[str, str]) -> None:
        """The model now holds the tensors with these names and keys."""
        self.conversions += [Conversion.renaming(name, [key]) for name, key in keys.items()]
        for key in keys.values():
            del self._in_files[key]

    def grow_vocabulary(self, old: int, new: int) -> None:
        """Gives rows of zeros to the carried tables, whose size must follow the config's."""
        for key, tensor in self._in_files.items():
            if is_token_table(key, tensor.shape, old):
                self._in_files[key] = Chunked.of(functional.pad(tensor.whole(), (0, 0, 0, new - old)))

    def leave_files(self, *, keep: bool) -> None:
        """Copies the carried tensors into host memory, or forgets them. The files may be a checkpoint's, and go."""
        self.carried |= {key: tensor.whole() for key, tensor in self._in_files.items() if keep}
        self._in_files = {}
