"""Turns a model folder into a GGUF file with llama.cpp's own programs."""

import logging
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from packtrain.config.commands import ExportOptions
from packtrain.console.terminal import printable
from packtrain.errors import TrainingError, UsageError, first_line
from packtrain.models.hf.reading import CONFIG, TOKENIZER_CONFIG
from packtrain.storage.files import read_json, write_json

logger = logging.getLogger(__name__)

GGUF = "model.gguf"
_CONVERTER = "convert_hf_to_gguf.py"
_QUANTISER = "llama-quantize"
_FLOAT_TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}  # the converter writes these
_SHOWN_LINES = 15
_SHOWN_BYTES = 4000

_GET_CONVERTER = """To get the converter, with an interpreter of its own:
  git clone --depth 1 https://github.com/ggml-org/llama.cpp
  python3 -m venv llama.cpp/.venv
  llama.cpp/.venv/bin/pip install -r llama.cpp/requirements/requirements-convert_hf_to_gguf.txt
Then add --llama-cpp-dir llama.cpp. --llama-cpp-python names another interpreter."""
_GET_QUANTISER = """Leave out --quantization, or get it with `conda install -c conda-forge llama.cpp`, or build it:
  cmake -S llama.cpp -B llama.cpp/build
  cmake --build llama.cpp/build --target llama-quantize"""


@dataclass(frozen=True)
class LlamaCpp:
    """The programs that an export needs, each known to be there."""

    converter: list[str]  # the interpreter and the script
    quantiser: str | None
    options: ExportOptions

    @classmethod
    def find(cls, options: ExportOptions) -> Self:
        script = _find_converter(options.llama_cpp_dir)
        root = script.parent
        quantiser = None
        if options.quantization not in (None, *_FLOAT_TYPES.values()):
            quantiser = _program(root / "build/bin" / _QUANTISER, root / _QUANTISER, _QUANTISER)
            if quantiser is None:
                raise UsageError(f"{_QUANTISER} is neither in {root / 'build/bin'} nor on PATH. {_GET_QUANTISER}")
        named = options.llama_cpp_python
        python = _program(named) if named else _program(root / ".venv/bin/python", "python3")
        if python is None:
            raise UsageError(f"The interpreter {named or 'python3'} was not found. {_GET_CONVERTER}")
        interpreter = [python, "-E"]  # a PYTHONPATH that is meant for packtrain would bring another transformers
        # The converter imports these two only once it reads a model.
        for probe in (["-c", "import sentencepiece, transformers"], [str(script), "--help"]):
            if failure := _failure_of([*interpreter, *probe], root):
                raise UsageError(f"{python} cannot run {_CONVERTER}: {failure}\n{_GET_CONVERTER}")
        return cls([*interpreter, str(script)], quantiser, options)

    def convert(self, model: Path, dtype: torch.dtype, name: str, target: Path) -> None:
        """Writes the GGUF file `target`. The folder `model` is used up, and its parent serves as scratch space."""
        if not self.options.trust_remote_code:
            _remove_code(model)
        kind = self.options.quantization
        outtype = kind if kind in _FLOAT_TYPES.values() else _FLOAT_TYPES.get(dtype, "f32")
        result = model.with_name("converted.gguf")
        logger.info("Converting to GGUF in %s.", outtype)
        arguments = [str(model), "--outfile", str(result), "--outtype", str(outtype), f"--model-name={name}"]
        _produce(result, _CONVERTER, [*self.converter, *arguments])
        shutil.rmtree(model)  # so that the disk never holds three copies
        if self.quantiser and kind:
            logger.info("Quantising to %s.", kind.upper())
            converted = result
            result = model.with_name("quantised.gguf")
            _produce(result, _QUANTISER, [self.quantiser, str(converted), str(result), kind.upper()])
        result.rename(target)


def _find_converter(folder: str | None) -> Path:
    places = [folder] if folder else filter(None, os.get_exec_path())
    for place in places:
        if os.path.isfile(script := Path(place, _CONVERTER)):  # noqa: PTH113 (Path.is_file fails in a closed folder)
            return script.resolve()
    raise UsageError(f"llama.cpp's {_CONVERTER} is not {f'in {folder}' if folder else 'on PATH'}. {_GET_CONVERTER}")


def _program(*candidates: str | Path) -> str | None:
    """The first that can be run. Links are not followed, since a virtual environment's interpreter is one."""
    return next((str(Path(found).absolute()) for each in candidates if (found := shutil.which(each))), None)


def _remove_code(model: Path) -> None:
    """For some families the converter runs whatever an `auto_map` names, without asking."""
    for path in list(model.rglob("*.py")):
        path.unlink()
    for path in (model / CONFIG, model / TOKENIZER_CONFIG):
        if path.exists() and "auto_map" in (settings := read_json(path)):
            del settings["auto_map"]
            write_json(path, settings)


def _produce(result: Path, program: str, command: list[str]) -> None:
    if failure := _failure_of(command, result.parent):
        raise TrainingError(f"Nothing was exported, since llama.cpp's {program} failed: {failure}")
    if result.is_file():
        with result.open("rb") as file:
            if file.read(4) == b"GGUF":
                return
    raise TrainingError(f"Nothing was exported, since {program} wrote no GGUF file. Check that it is llama.cpp's.")


def _failure_of(command: list[str], folder: Path) -> str | None:
    """Runs a program in `folder`. If it fails, returns its status and its last lines as plain text."""
    with tempfile.TemporaryFile() as log:
        try:
            status = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log).returncode
        except OSError as error:
            return f"{first_line(error)}."
        if status == 0:
            return None
        log.seek(max(0, log.seek(0, os.SEEK_END) - _SHOWN_BYTES))
        text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", log.read().decode(errors="replace"))  # colours and cursor moves
    lines = [f"  {printable(line)}" for line in text.splitlines() if line.strip()]
    ending = f"signal {-status}" if status < 0 else f"status {status}"
    return "\n".join([f"it ended with {ending}.", *lines[-_SHOWN_LINES:]])
