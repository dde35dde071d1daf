"""The ways in which a kernel can run, and the accuracy that each owes."""

from dataclasses import dataclass, replace

import torch

from packtrain.ops import backend
from tests.support.oracle import error

ON_GPU = torch.cuda.is_available()


@dataclass(frozen=True)
class Route:
    """Triton runs natively in bf16 on a GPU, and otherwise in its interpreter, whose bf16 is wrong, in fp32."""

    name: str

    @property
    def device(self):
        return "cuda" if ON_GPU else "cpu"

    @property
    def dtype(self):
        return torch.bfloat16 if ON_GPU and self.name != "reference" else torch.float32

    def select(self, monkeypatch):
        monkeypatch.setattr(backend, "uses_triton", lambda tensor: self.name != "reference")
        if not ON_GPU:
            _mend_interpreter(monkeypatch)
            _speed_up_interpreter(monkeypatch)
            monkeypatch.setattr(
                backend, "gpu_properties", lambda device: backend.GpuProperties(9 if self.name == "hopper" else 8, 2)
            )
        elif self.name == "ampere":
            processors = backend.gpu_properties(torch.device("cuda")).multiprocessors
            monkeypatch.setattr(backend, "gpu_properties", lambda device: backend.GpuProperties(8, processors))
            monkeypatch.setenv("DISABLE_MMA_V3", "1")  # Ampere's tiles then get its matmul instructions on Hopper too
        return self

    def normal(self, *shape, seed, scale=1.0):
        return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).to(self.device, self.dtype)

    def check(self, function, reference, *inputs, tolerance=1e-5):
        """Compares outputs and gradients with `reference` in fp64: in bf16, at most twice the eager error."""
        exact = _results(reference, [None if each is None else each.double() for each in inputs], self.dtype)
        eager, actual = _results(reference, inputs, self.dtype), _results(function, inputs, self.dtype)
        for index, (ours, theirs, truth) in enumerate(zip(actual, eager, exact, strict=True)):
            allowed = max(2 * error(theirs, truth), tolerance) if self.dtype == torch.bfloat16 else tolerance
            assert error(ours, truth) <= allowed, f"result {index}"


def _results(function, inputs, dtype):
    """The outputs, then the inputs' gradients under a different upstream weight for each output element."""
    leaves = [None if each is None else each.detach().requires_grad_() for each in inputs]
    outputs = function(*leaves)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    generator = torch.Generator().manual_seed(99)
    upstream = [(torch.rand(each.shape, generator=generator) * 3 - 1).to(dtype).to(each) for each in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [each for each in leaves if each is not None], upstream)]


def _mend_interpreter(monkeypatch):
    """Triton 3.6 calls `int` on a one-element array for a loop bound, which numpy 2.4 refuses."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patched)


def _speed_up_interpreter(monkeypatch):
    """Leaves out two things that take 40% of the interpreter's time and have no effect."""
    from triton.runtime import interpreter

    # It checks each integer operation for overflow, and drops the result unless it is set to debug.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))

    # A launch wraps Triton's builtins, and each call inside it searches the same modules for more.
    wrap, launch, wrapped = interpreter._patch_builtin, interpreter.GridExecutor.__call__, set()

    def wrap_once(module, *arguments):
        if module not in wrapped:
            wrapped.add(module)
            wrap(module, *arguments)

    def launch_afresh(*arguments, **options):
        wrapped.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_builtin", wrap_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
