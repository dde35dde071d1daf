"""The number that a text gives as its answer."""

import re
from decimal import Decimal
from fractions import Fraction

_AS_ASCII = {ord("\N{MINUS SIGN}"): "-"} | {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}
_PLAIN = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)])-)?(?P<top>(?:{_PLAIN})(?:[eE][-+]?\d{{1,3}}\b)?)(?: ?/ ?(?P<bottom>{_PLAIN}))?"
)
_AFTER_HASHES = re.compile(rf"####[\s*]*((?>{_NUMBER.pattern}))(?![.):] +\S)")  # and not a numbered heading
_LATEX_FRACTION = re.compile(r"(-?)\\[dt]?frac\s*(?:\{\s*(-?)([\d.,]+)\s*\}|(\d))\s*(?:\{\s*([\d.,]+)\s*\}|(\d))")
_DECORATION = re.compile(r"\\?[$€£%]|\^\{?\\circ\}?|\\[,!()\[\]]|\\(?:text|math)[a-z]*|\\left|\\right")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")
_ALGEBRA = re.compile(r"[\\^√π+/²³¼½¾]|\d-|^\(-?\d\)$|\d[a-zA-Z]\b|\b[a-zA-Z] ?-|- ?[a-zA-Z]\b")


def final_number(text: str) -> Fraction | None:
    """The number that is marked as the answer, or else the last one."""
    text, is_marked = _answer_in(text)
    return _stated_number(text) if is_marked else _last_number(text)


def expected_number(value: object) -> Fraction | None:
    """The number in a column's value, which may be a number, a worked solution, or a formula that is no number."""
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if value is None or isinstance(value, list | tuple | dict):
        return None
    return _stated_number(_answer_in(str(value))[0])


def _answer_in(text: str) -> tuple[str, bool]:
    """The part that holds the answer, and whether something marks it as that."""
    text = text.rpartition("</think>")[2].partition("<think>")[0]  # a block may also follow words, and stay open
    text = text.translate(_AS_ASCII).replace("{,}", ",")
    text = _LATEX_FRACTION.sub(_with_a_slash, _DECORATION.sub("", text))
    _, tag, text = text.rpartition("<answer>")
    text = text.partition("</answer>")[0]
    _, box, text = text.rpartition("\\boxed{")
    if box:
        depth = 1
        ends = (at for at, each in enumerate(text) if not (depth := depth + (each == "{") - (each == "}")))
        return text[: next(ends, None)], True
    if hashes := list(_AFTER_HASHES.finditer(text)):
        return hashes[-1][1], True
    return text, bool(tag)


def _with_a_slash(found: re.Match[str]) -> str:
    return f" {'-' * (found[1] != (found[2] or ''))}{found[3] or found[4]}/{found[5] or found[6]}"


def _stated_number(text: str) -> Fraction | None:
    """The one number that an answer states. `2x + 3`, `1, 2, 3` and an accountant's `(3)` are not the number 3."""
    if len(_WORD.findall(text)) > 1:
        return _last_number(text)
    text = text.rpartition("=")[2]
    rest, count = _NUMBER.subn("0", text)
    return _last_number(text) if count == 1 and not _ALGEBRA.search(rest.strip().removeprefix("+")) else None


def _last_number(text: str) -> Fraction | None:
    for found in list(_NUMBER.finditer(text))[-1:]:
        top, bottom = (Fraction(Decimal((found[part] or "1").replace(",", ""))) for part in ("top", "bottom"))
        return (-top if found["minus"] else top) / bottom if bottom else None
    return None
