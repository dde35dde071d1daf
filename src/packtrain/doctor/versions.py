"""What is installed, from the packages' records. None of them is imported."""

import platform
from importlib.metadata import PackageNotFoundError, version

from packtrain.doctor.findings import Findings
from packtrain.version import __version__

_PACKAGES = (
    *("torch", "triton", "transformers", "tokenizers", "huggingface-hub", "datasets", "safetensors", "numpy"),
    *("nvidia-cudnn-frontend", "nvidia-ml-py", "bitsandbytes", "s3fs", "tensorboard", "wandb"),
)


def examine() -> Findings:
    own = {"packtrain": __version__, "python": platform.python_version(), "system": platform.platform()}
    return own | {name: _installed(name) for name in _PACKAGES}


def _installed(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None
