"""Stand-ins for llama.cpp's converter and quantiser. Their "GGUF" file holds what they were asked, as JSON."""

import json
import sys
import venv
from pathlib import Path

CONVERTER = "convert_hf_to_gguf.py"

_CONVERT = """
parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--outfile", type=Path)
parser.add_argument("--outtype", choices=["f32", "f16", "bf16"])
parser.add_argument("--model-name")
given = parser.parse_args()
shutil.copytree(given.model, Path(__file__).with_name("seen"), dirs_exist_ok=True)
given.outfile.write_text("GGUF" + json.dumps(dict(outtype=given.outtype, name=given.model_name, prefix=sys.prefix)))
"""
_QUANTISE = """
source, target, kind = sys.argv[1:]
Path(target).write_text("GGUF" + json.dumps(json.loads(Path(source).read_text()[4:]) | {"quantised": kind}))
"""


def stand_ins(folder):
    """Lays out llama.cpp's folder. The converter copies the model that it gets to `seen` there."""
    write_program(folder / CONVERTER, _CONVERT)
    write_program(folder / "build/bin/llama-quantize", _QUANTISE)
    venv.create(folder / ".venv", symlinks=True)
    for module in ("sentencepiece", "transformers"):
        (next(folder.glob(".venv/lib/*/site-packages")) / f"{module}.py").touch()
    return folder


def write_program(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{sys.executable} -S\nimport argparse, json, shutil, sys\nfrom pathlib import Path\n{source}")
    path.chmod(0o755)


def header_of(path):
    return json.loads(Path(path).read_text().removeprefix("GGUF"))
