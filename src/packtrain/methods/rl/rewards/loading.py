"""Loads the functions that `--reward` names."""

import difflib
import importlib
import importlib.util
import sys
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from packtrain.config.base import is_built_in, is_reward_model
from packtrain.errors import UsageError, first_line, quoted
from packtrain.methods.rl.options import REWARD_FORMS
from packtrain.methods.rl.rewards.built_in import BUILT_IN
from packtrain.methods.rl.rewards.reward import Reward, cause_of

Spec = str | Callable[..., Any]


def load(specs: Iterable[Spec]) -> list[Reward]:
    files: dict[Path, ModuleType] = {}
    before = dict(sys.modules)

    def loaded(spec: Spec) -> Reward:
        if callable(spec):
            return Reward(spec)
        if is_reward_model(spec):
            from packtrain.methods.rl.rewards.model import RewardModel  # which needs torch

            return RewardModel(spec)
        if is_built_in(spec):
            name, _, argument = spec.partition(":")
            return BUILT_IN[name](argument)
        where, _, name = spec.rpartition(":") if ":" in spec else (spec, "", "")
        if where.endswith(".py"):
            if (path := Path(where).expanduser().resolve()) not in files:
                known = sys.modules.get(path.stem)  # another reward's file may have imported it just now
                is_fresh = known is not before.get(path.stem) and getattr(known, "__file__", None) == str(path)
                files[path] = known if known and is_fresh else _run_file(path, where)
            return Reward(_function_in(files[path], where, name))
        if not name or not all(part.isidentifier() for part in where.split(".")):
            raise UsageError(f"--reward {spec:.80} is not known. Give {REWARD_FORMS}.")
        return Reward(_function_in(_imported(where), where, name))

    return list(map(loaded, specs))


def _run_file(path: Path, written: str) -> ModuleType:
    """Runs a reward's file from its source each time, so that a notebook sees an edit."""
    try:
        code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    except OSError as error:
        raise UsageError(f"--reward {written}: {error.strerror}. Check the path.") from None
    except (SyntaxError, ValueError) as error:
        place = f"{written}, line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else written
        raise UsageError(f"{place}: {getattr(error, 'msg', error)}. Correct the reward's file.") from None
    folder = str(path.parent)
    module = ModuleType(_module_name(path))
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.insert(0, folder)
    try:
        exec(code, vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        raise UsageError(f"Importing {written} raised {cause_of(error, str(path))}. Correct the file.") from error
    finally:
        sys.path.remove(folder)
    _search_last(folder)
    return module


def _module_name(path: Path) -> str:
    """The file's own name, by which sibling files and workers import it, unless that would hide another module."""
    name = path.stem
    if name in sys.modules:
        is_free = getattr(sys.modules[name], "__file__", None) == str(path)
    else:
        found = importlib.util.find_spec(name) if name.isidentifier() else None
        is_free = name.isidentifier() and (found is None or found.origin == str(path))
    return name if is_free else f"reward_{zlib.crc32(bytes(path)):08x}"


def _search_last(folder: str) -> None:
    """Appends to `sys.path`. At the front, a file such as `tokenize.py` would hide a module that torch needs."""
    if folder not in sys.path:
        sys.path.append(folder)


def _imported(name: str) -> ModuleType:
    _search_last(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"--reward {name}: {first_line(error)}. Install it, or give a file.py:function.") from None
        raise UsageError(f"Importing {name} raised {cause_of(error, None)}. Correct the module.") from error


def _function_in(module: ModuleType, where: str, name: str) -> Callable[..., Any]:
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if callable(found):
        return found  # type: ignore[no-any-return]
    if found is not None:
        raise UsageError(f"{where}:{name} is not a function, but {quoted(found)}. Name a function.")
    own = [
        key
        for key, each in vars(module).items()
        if callable(each) and getattr(each, "__module__", "") == module.__name__
    ]
    nearest = difflib.get_close_matches(name, dir(module), n=1) if name else []
    advice = f"Did you mean {where}:{nearest[0]}?" if nearest else f"Name one, as in {where}:{(own or ['reward'])[0]}."
    raise UsageError(
        f"{where} has no function {quoted(name)}. {advice}" if name else f"--reward {where} names no function. {advice}"
    )
