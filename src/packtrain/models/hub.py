"""A model's files, from a folder or from Hugging Face."""

from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RepositoryNotFoundError

from packtrain.errors import UsageError, first_line
from packtrain.tensor_files import shard_names


def fetch(name: str, filename: str) -> Path | None:
    """One of the model's files, or None if it has none of that name."""
    if Path(name).is_dir():
        return path if (path := Path(name, filename)).is_file() else None
    if Path(name).exists() or name.startswith((".", "/")) or name.count("/") > 1:
        raise UsageError(f"{name} is not a folder. Give a model's folder, or its Hugging Face name as owner/model.")
    try:
        return Path(hf_hub_download(name, filename))
    except EntryNotFoundError:
        return None
    except GatedRepoError as error:
        raise UsageError(f"{name} is gated. Accept its terms on Hugging Face, then run `hf auth login`.") from error
    except RepositoryNotFoundError:
        return None
    except Exception as error:  # a malformed name, or any failure of the network or the disk
        raise UsageError(
            f"The model {name} is not a folder here, and fetching its {filename} failed: {first_line(error)}. "
            "Check the name and the connection."
        ) from error


def config_file(name: str) -> Path:
    if path := fetch(name, "config.json"):
        return path
    if not Path(name).is_dir():
        raise UsageError(
            f"The model {name} is neither a folder here nor found on Hugging Face. Check the name and the "
            "connection, and run `hf auth login` if it is private."
        )
    if Path(name, "run.json").exists():
        raise UsageError(f"{name} holds an unfinished run. Finish it with --resume, or give one of its checkpoints.")
    raise UsageError(f"{name} has no config.json. Give the folder of a whole model, as save_pretrained writes it.")


def fetch_weights(name: str, stem: str = "model") -> Path:
    """Returns the folder that holds them."""
    weights = fetch(name, f"{stem}.safetensors")
    if weights is None and (weights := fetch(name, f"{stem}.safetensors.index.json")):
        for shard in shard_names(weights):
            if fetch(name, shard) is None:
                raise UsageError(f"{name} lacks {shard}, or it could not be downloaded. Get it again.")
    if weights is None:
        raise UsageError(
            f"{name} has no {stem}.safetensors, or it could not be downloaded. Pickled weights (.bin) are "
            "never loaded: if you trust them, convert them with save_pretrained."
        )
    return weights.parent
