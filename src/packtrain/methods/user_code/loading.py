"""Loads the functions and classes that options name, as `file.py:name` or `module:name`."""

import difflib
import importlib
import importlib.util
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from packtrain.errors import UsageError, first_line, quoted
from packtrain.methods.user_code.calling import cause_of

Spec = str | Callable[..., Any]


class Loader:
    """Runs each file once, however many options name it."""

    def __init__(self) -> None:
        self._files: dict[Path, ModuleType] = {}
        self._before = dict(sys.modules)

    def function(self, spec: Spec, flag: str, forms: str) -> Callable[..., Any]:
        """`flag` is the option that has this value, and `forms` says what it takes."""
        if callable(spec):
            return spec
        where, _, name = spec.rpartition(":") if ":" in spec else (spec, "", "")
        if where.endswith(".py"):
            return _function_in(self._module_at(where, flag), where, name, flag)
        if not name or not all(part.isidentifier() for part in where.split(".")):
            raise UsageError(f"{flag} {spec:.80} is not known. Give {forms}.")
        return _function_in(_imported(where, flag), where, name, flag)

    def _module_at(self, where: str, flag: str) -> ModuleType:
        if (path := Path(where).expanduser().resolve()) not in self._files:
            known = sys.modules.get(path.stem)  # another file may have imported it just now
            is_fresh = known is not self._before.get(path.stem) and getattr(known, "__file__", None) == str(path)
            self._files[path] = known if known and is_fresh else _run_file(path, where, flag)
        return self._files[path]


def _run_file(path: Path, written: str, flag: str) -> ModuleType:
    """Runs a file from its source each time, so that a notebook sees an edit."""
    try:
        code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    except OSError as error:
        raise UsageError(f"{flag} {written}: {error.strerror}. Check the path.") from None
    except (SyntaxError, ValueError) as error:
        place = f"{written}, line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else written
        raise UsageError(f"{place}: {getattr(error, 'msg', error)}. Correct the file.") from None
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
    return name if is_free else f"user_code_{zlib.crc32(bytes(path)):08x}"


def _search_last(folder: str) -> None:
    """Appends to `sys.path`. At the front, a file such as `tokenize.py` would hide a module that torch needs."""
    if folder not in sys.path:
        sys.path.append(folder)


def _imported(name: str, flag: str) -> ModuleType:
    _search_last(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"{flag} {name}: {first_line(error)}. Install it, or give a file.py:function.") from None
        raise UsageError(f"Importing {name} raised {cause_of(error, None)}. Correct the module.") from error


def _function_in(module: ModuleType, where: str, name: str, flag: str) -> Callable[..., Any]:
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
    advice = f"Did you mean {where}:{nearest[0]}?" if nearest else f"Name one, as in {where}:{(own or ['NAME'])[0]}."
    raise UsageError(
        f"{where} has no function {quoted(name)}. {advice}" if name else f"{flag} {where} names no function. {advice}"
    )
