"""Show how data is read, masked and packed, or export it as MDS shards."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from packtrain.config.commands import InspectOptions
from packtrain.console.terminal import emit, printable
from packtrain.wording import counted

_MOST_CHARACTERS = 800
_MOST_SEQUENCES = 4
_BAR_WIDTH = 40


def run(options: InspectOptions) -> None:
    from rich.console import Console
    from rich.text import Text

    from packtrain.tools.data import inspect_data

    report = inspect_data(options)
    if options.json_output:
        emit(report)
        return
    console = Console(soft_wrap=True)
    with console.capture() as captured:  # rich would end the program on a closed pipe
        console.print(Text.assemble(*_styled(report)))
    emit(captured.get().encode(console.encoding, "backslashreplace").decode(console.encoding), end="")


def _styled(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The report's text in pieces, each with its style."""
    for title, value in _figures(report):
        yield f"{title:<9}", "bold"
        yield f"{printable(value)}\n", ""
    yield "\nExamples by their tokens", "bold"
    most = max(report["lengths"].values())
    for bound, count in report["lengths"].items():
        yield f"\n  up to {int(bound):>9,} {count:>11,} {'#' * max(round(_BAR_WIDTH * count / most), 1)}", ""
    for sample in report["samples"]:
        sequences = sample["sequences"]
        label = f", labelled {str(sample['label']).lower()}" if "label" in sample else ""
        for number, sequence in enumerate(sequences[:_MOST_SEQUENCES], 1):
            which = sequence["side"] or f"sequence {number} of {len(sequences)}"
            title = f"{sample['source']}, row {sample['row']}{label}{f', {which}' * (len(sequences) > 1)}"
            shared = f", {sequence['shared']:,} shared" if sequence["shared"] else ""
            yield printable(f"\n\n{title}: {counted(sequence['tokens'], 'token')}{shared}; «scored»\n"), "bold"
            for stretch in sequence["stretches"]:
                if "image" in stretch:
                    yield _image(stretch["image"]), "cyan"
                    continue
                text = _shortened(stretch["text"])
                yield (f"«{text}»", "green") if stretch["scored"] else (text, "dim")


def _figures(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "format", report["shape"]
    yield "rows", "{rows_kept:,} kept of {rows_read:,} read".format_map(report)
    if "labels" in report:
        yield "labels", "{true:,} true, {false:,} false".format_map(report["labels"])
    for reason, count in report["dropped"].items():
        yield "dropped", f"{count:,}: {reason}"
    for fate in ("cut", "split"):
        if count := report[f"rows_{fate}"]:
            yield fate, f"{count:,} at {report['max_length']:,} tokens"
    tokens = f"{report['tokens']:,} in {counted(report['examples'], 'example')}"
    yield "tokens", f"{tokens}, {report['scored_tokens']:,} scored, longest {report['longest']:,}"
    if "images" in report:
        cost = f"{counted(report['image_tokens'], 'token')} ({report['image_tokens'] / report['tokens']:.0%})"
        yield "images", f"{report['images']:,} with {cost}, the largest {report['largest_image']:,}"
    unshared = report["tokens"] + report["shared_tokens"]
    saved = f"saves {counted(report['shared_tokens'], 'token')} ({report['shared_tokens'] / unshared:.1%})"
    yield "sharing", saved if report["model_shares_prefixes"] else f"{saved}: this model computes each sequence whole"
    packing = (
        "{packing_efficiency:.1%} efficient in micro-batches of {micro_batch_tokens:,} (padded steps would be "
        "{padded_efficiency:.1%}); steps in an epoch: {steps_per_epoch:,}"
    )
    yield "packing", packing.format_map(report)
    if export := report.get("export"):
        examples, rows = counted(export["examples"], "example"), counted(export["rows"], "row")
        yield "export", f"one epoch of {examples}, as {rows} in {export['folder']}"


def _image(image: dict[str, Any]) -> str:
    name = f" {PurePath(image['file']).name}" if image["file"] else ""
    return printable(f"[image{name}, {image['width']} x {image['height']}: {counted(image['tokens'], 'token')}]")


def _shortened(text: str) -> str:
    if len(text) > _MOST_CHARACTERS:
        half = _MOST_CHARACTERS // 2
        text = f"{text[:half]} [... {counted(len(text) - 2 * half, 'character')} ...] {text[-half:]}"
    return printable(text)
