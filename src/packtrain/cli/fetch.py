"""Download a model, for a host with no network."""

from packtrain.config.commands import FetchOptions
from packtrain.console.terminal import emit


def run(options: FetchOptions) -> None:
    from packtrain.models.hf.pretrained import Pretrained
    from packtrain.storage.tensor_files import TensorFiles

    folder = Pretrained.open(options.model, trust_remote_code=options.trust_remote_code).fetch_weights()
    TensorFiles(folder, "model")  # damage is best found while there is a network
    emit(folder)
