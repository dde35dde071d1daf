"""The report for a terminal."""

from collections.abc import Callable, Iterator

from packtrain.doctor.findings import Findings
from packtrain.terminal import printable

_Rows = Iterator[tuple[str, str]]


def section(name: str, findings: Findings) -> str:
    title, rows = _SECTIONS[name]
    if "dtype" in findings:
        title += " in {dtype} on {device}".format_map(findings)
    shown = [("broken", findings["error"])] if "error" in findings else rows(findings)
    # A newline in a process's name or a path must not start a row of its own.
    return "\n".join([title, *(printable(f"  {label:<27} {text}").replace("\n", r"\n") for label, text in shown)])


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def _or_error(findings: Findings, describe: Callable[[Findings], str]) -> str:
    return f"broken: {findings['error']}" if "error" in findings else describe(findings)


def _versions(versions: Findings) -> _Rows:
    yield from ((name, version) for name, version in versions.items() if version)
    if missing := [name for name, version in versions.items() if not version]:
        yield "not installed", ", ".join(missing)


def _caches(caches: Findings) -> _Rows:
    def describe(cache: Findings) -> str:
        held = ("" if cache["counted_all"] else "at least ") + _size(cache["bytes"])
        facts = f"{held if cache['exists'] else 'not made yet'}, {_size(cache['free_bytes'])} free on its disk"
        return f"{cache['path']}: {facts}{'' if cache['writable'] else ', cannot be written'}"

    return ((name, _or_error(cache, describe)) for name, cache in caches.items())


def _cards(cards: Findings) -> _Rows:
    yield from ((label, cards[key]) for key, label in (("driver", "driver"), ("cuda", "torch's CUDA")) if cards[key])
    if "why_none" in cards:
        yield "none", cards["why_none"]
    for card in cards["devices"]:
        memory = _or_error(card, lambda each: f"{_size(each['free_bytes'])} free")
        if "name" not in card:
            yield f"cuda:{card['index']}", memory
            continue
        yield f"cuda:{card['index']}", f"{card['name']} ({card['capability']}), {_size(card['total_bytes'])}, {memory}"
        if not card["processes"]:
            yield "  processes", "unknown; pip install 'packtrain[nvml]'" if card["processes"] is None else "none seen"
        for each in card["processes"] or ():
            who = f"{each['owner']}, {each['name']}" if each["owner"] else "owner unknown"
            yield (
                f"  pid {each['pid']}",
                f"{'memory unknown' if each['bytes'] is None else _size(each['bytes'])}, {who}",
            )


def _kernels(kernels: Findings) -> _Rows:
    for title, choice in kernels["choices"].items():
        yield title, _or_error(choice, lambda each: "; ".join([each["uses"], *each["why_not_faster"]]))


def _self_test(test: Findings) -> _Rows:
    for name, check in test["checks"].items():
        detail = "" if check["passed"] else ": a step did not lower the loss"
        if "allowed" in check:
            error = "not finite" if check["relative_error"] is None else f"off by {check['relative_error']:.1e}"
            detail = f": {error}, with {check['allowed']:.1e} allowed"
        where = f", in {check['worst']}" if "worst" in check and not check["passed"] else ""
        yield name, f"{'passed' if check['passed'] else 'FAILED'}{detail}{where}"


_SECTIONS: dict[str, tuple[str, Callable[[Findings], _Rows]]] = {
    "versions": ("Versions", _versions),
    "caches": ("Caches", _caches),
    "cards": ("Cards", _cards),
    "kernels": ("Kernels", _kernels),
    "self_test": ("Self-test", _self_test),
}
