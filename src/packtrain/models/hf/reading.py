"""Which files belong to a model, and reading them into memory: their folder may be gone by the next save."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from packtrain.errors import UsageError, first_line
from packtrain.models.hf.hub import fetch, fetch_all
from packtrain.storage.files import load_json

Files = dict[str, bytes]  # by their path within the model's folder

CONFIG = "config.json"
GENERATION = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEKKEN = "tekken.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"
PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_CONFIG = "processor_config.json"

# mistral-common reads these in place of all other tokenizer files, and brings a chat format of its own.
MISTRAL_FILES = (TEKKEN, "tokenizer.model.v1", "tokenizer.model.v3", "tokenizer.model.v7")
# The vocabulary in other libraries' formats. None of them holds added tokens or a template.
VOCABULARY_FILES = ("tokenizer.model", "spiece.model", "tiktoken.model", "vocab.json", "vocab.txt", "merges.txt")
TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, TEMPLATE)
PROCESSOR_FILES = (
    PROCESSOR_CONFIG,
    PROCESSOR_TEMPLATE,
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
_KNOWN_FILES = (CONFIG, GENERATION, *TOKENIZER_FILES, *VOCABULARY_FILES, *MISTRAL_FILES, *PROCESSOR_FILES)
# Files whose names vary. From the Hub, transformers fetches those that a tokenizer needs.
_PATTERNS = (f"{NAMED_TEMPLATES}/*.jinja", "*.tiktoken", "tokeniz*.model", "sentencepiece*.model")
MOST_BYTES = 256 << 20  # of one file; the largest tokenizers have about 35 MB

# Neither pattern admits a way out of the folder. A class in another repository is written `owner/name--module.Class`.
_OWN_CLASS = re.compile(r"(?!.*--)((?:\w[\w-]{0,99}/){0,8}\w[\w-]{0,99})\.\w+")
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from[ \t]+(\.+)([\w.]{0,200})[ \t]+import[ \t]*(\([^()]*|.*)", re.MULTILINE)


def read_files(name: str, commit: str | None, folder: Path) -> Files:
    """A model's config, tokenizer, processor and code files. A README, weights and pickles are never among them.

    `folder` is the model's own, or its place in the Hub's cache.
    """
    fetch_all(name, _KNOWN_FILES, commit)
    paths = [folder / each for each in _KNOWN_FILES]
    paths += [path for pattern in _PATTERNS for path in sorted(folder.glob(pattern))]
    files = {path.relative_to(folder).as_posix(): _read(path) for path in paths if path.is_file()}

    def read_code(filename: str) -> bytes | None:
        path = fetch(name, filename, commit)
        return _read(path) if path else None

    return files | code_named_by(files, read_code)


def is_model_file(name: str) -> bool:
    """Whether a path within a model's folder is that of a config, tokenizer or processor file."""
    return name in _KNOWN_FILES or any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in _PATTERNS)


def code_named_by(files: Files, read: Callable[[str], bytes | None]) -> Files:
    """The Python files that `files` name in an `auto_map`, and those that they import. None of them is run."""
    configs = (settings_in(files, name) for name in (CONFIG, TOKENIZER_CONFIG, *PROCESSOR_FILES))
    classes = (_OWN_CLASS.fullmatch(each) for config in configs for each in _classes_in(config))
    waiting = [f"{match[1]}.py" for match in classes if match]
    found: dict[str, bytes | None] = {}
    while waiting:
        filename = waiting.pop()
        if filename not in found:
            found[filename] = source = read(filename)
            waiting += _imported_by(filename, source or b"")
    return {filename: source for filename, source in found.items() if source is not None}


def _classes_in(config: dict[str, Any]) -> Iterator[str]:
    """Yields the classes in the `auto_map` of a config or its sub-configs. A tokenizer lists a slow and a fast one."""
    for part in (config, *config.values()):
        auto_map = part.get("auto_map") if isinstance(part, dict) else None
        for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
            classes = entry if isinstance(entry, list) else [entry]
            yield from (each for each in classes if isinstance(each, str))


def _imported_by(filename: str, source: bytes) -> Iterator[str]:
    """The files that a module's relative imports may mean."""
    packages = PurePosixPath(filename).parents
    for dots, module, names in _RELATIVE_IMPORT.findall(source.decode(errors="replace")):
        if len(dots) > len(packages):
            continue
        for each in [module] if module else re.findall(r"\b\w{1,100}\b", names):
            path = packages[len(dots) - 1].joinpath(*each.split("."))
            yield f"{path}.py"
            yield f"{path}/__init__.py"


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB. Restore it from a copy.")
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {first_line(error)}. Restore it from a copy.") from error
    if path.name in (GENERATION, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, *PROCESSOR_FILES):
        load_json(lambda: content, str(path))  # a save may patch it, and damage is best found before training
    return content


def settings_in(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """The object in a JSON file, which is empty if there is no such file."""
    return load_json(lambda: files[name], name) if name in files else {}


def set_settings(files: Files, name: str, settings: dict[str, Any]) -> None:
    """Rewrites a JSON file, unless its content would not change."""
    if settings != settings_in(files, name):
        text = json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
        files[name] = text.encode(errors="backslashreplace")  # which is also JSON's escape for half a surrogate pair


def only(files: Files, names: Iterable[str]) -> Files:
    return {name: files[name] for name in names if name in files}


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
