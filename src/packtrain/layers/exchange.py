"""The points in a pass at which ranks exchange weights and gradients. `distributed/sharding.py` fills them in."""

from torch import Tensor, nn


class Exchange:
    """This one exchanges nothing. A module is an embedding, a stage or a head, and they are announced in their order.

    The calls are made by the host, so CUDA graphs are cut where the bucket changes.
    """

    def bucket_of(self, module: nn.Module) -> int | None:
        return None

    def overwrites(self, module: nn.Module) -> bool:
        """Whether each micro-batch replaces its gradient sums, and not only a step's first."""
        return False

    def before_forward(self, module: nn.Module) -> None:
        pass

    def before_backward(self, module: nn.Module) -> None:
        """Also says that the backward pass of all later modules is queued."""

    def end_pass(self) -> None:
        """A micro-batch is done, with its backward pass if it has one."""

    def skip_pass(self, *, trains: bool) -> None:
        """Computes nothing, but makes the collectives that remain of a micro-batch, so that no rank is left waiting."""

    def after_update(self) -> None:
        """Each rank has changed its own shards of the weights."""

    def watched(self, module: nn.Module, outputs: Tensor) -> Tensor:
        """Has autograd call `before_backward` once it has the gradient of the module's `outputs`."""
        if outputs.requires_grad and self.bucket_of(module) is not None:
            outputs.register_hook(lambda _: self.before_backward(module))
        return outputs
