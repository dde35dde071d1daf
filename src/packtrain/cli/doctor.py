"""Show this machine's GPUs, kernels and caches, and test its arithmetic."""

from collections.abc import Callable, Iterator

from packtrain.config.base import JsonOptions
from packtrain.console.terminal import emit, gib, printable
from packtrain.errors import TrainingError
from packtrain.tools.doctor.examination import Findings, examine, has_error

_Rows = Iterator[tuple[str, str]]


def run(options: JsonOptions) -> None:
    report = {}
    for name, findings in examine():
        report[name] = findings
        if not options.json_output:  # at once, since a faulty GPU may crash or hang the next part
            emit(section(name, findings), end="\n\n")
    faulty = [name for name, findings in report.items() if has_error(findings) or findings.get("passed") is False]
    if options.json_output:
        emit({"ok": not faulty} | report)
    if faulty:
        raise TrainingError(f"There is a fault in: {', '.join(faulty).replace('_', '-')}.")


def section(name: str, findings: Findings) -> str:
    title, rows = _SECTIONS[name]
    if "dtype" in findings:
        title += " in {dtype} on {device}".format_map(findings)
    shown = [("broken", findings["error"])] if "error" in findings else rows(findings)
    # A newline in a process's name or a path must not start a row of its own.
    return "\n".join([title, *(printable(f"  {label:<27} {text}").replace("\n", r"\n") for label, text in shown)])


def _or_error(findings: Findings, describe: Callable[[Findings], str]) -> str:
    return f"broken: {findings['error']}" if "error" in findings else describe(findings)


def _versions(versions: Findings) -> _Rows:
    yield from ((name, version) for name, version in versions.items() if version)
    if missing := [name for name, version in versions.items() if not version]:
        yield "not installed", ", ".join(missing)


def _caches(caches: Findings) -> _Rows:
    def describe(cache: Findings) -> str:
        held = ("" if cache["counted_all"] else "at least ") + gib(cache["bytes"])
        facts = f"{held if cache['exists'] else 'not made yet'}, {gib(cache['free_bytes'])} free on its disk"
        return f"{cache['path']}: {facts}{'' if cache['writable'] else ', cannot be written'}"

    return ((name, _or_error(cache, describe)) for name, cache in caches.items())


def _gpus(gpus: Findings) -> _Rows:
    labels = {"driver": "driver", "cuda": "torch's CUDA", "why_none": "none"}
    yield from ((label, gpus[key]) for key, label in labels.items() if gpus.get(key))
    for gpu in gpus["devices"]:
        memory = _or_error(gpu, lambda each: f"{gib(each['free_bytes'])} free")
        if "name" not in gpu:
            yield f"cuda:{gpu['index']}", memory
            continue
        yield f"cuda:{gpu['index']}", f"{gpu['name']} ({gpu['capability']}), {gib(gpu['total_bytes'])}, {memory}"
        if not gpu["processes"]:
            yield "  processes", "unknown; pip install 'packtrain[nvml]'" if gpu["processes"] is None else "none seen"
        for each in gpu["processes"] or ():
            used = "memory unknown" if each["bytes"] is None else gib(each["bytes"])
            who = f"{each['owner']}, {each['name']}" if each["owner"] else "owner unknown"
            yield f"  pid {each['pid']}", f"{used}, {who}"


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
    "cards": ("GPUs", _gpus),
    "kernels": ("Kernels", _kernels),
    "self_test": ("Self-test", _self_test),
}
