"""How data is read, masked and packed for a model, without its weights."""

from collections.abc import Iterator
from itertools import chain, groupby, islice, zip_longest
from typing import Any

from packtrain.batch import TokenSequence
from packtrain.config.commands import InspectOptions
from packtrain.config.engine import GPU_MICRO_BATCH_TOKENS, EngineOptions
from packtrain.config.parsing import narrowed
from packtrain.config.training import StepOptions
from packtrain.data.cache import cache_folder
from packtrain.data.corpus import Corpus, prepare_all, summary_of
from packtrain.data.export import check_is_free, export
from packtrain.data.images.processing import Pixels
from packtrain.data.packing import pack
from packtrain.data.preparation import Prepared
from packtrain.data.prompts import stored_prompts
from packtrain.data.readers.locations import Location
from packtrain.data.sources import open_sources
from packtrain.data.steps import StepPlan
from packtrain.data.store import Store
from packtrain.data.tokenize.encoding import LABELLED_FALSE, Encoder
from packtrain.data.tokenize.labelled import LabelledEncoder
from packtrain.engine.encoders import encoder_for, source_kind
from packtrain.engine.model_choice import model_in, open_model
from packtrain.errors import UsageError
from packtrain.methods.counting import as_computed, counted_and_logged

_STEPS_PACKED = 50


def inspect_data(options: InspectOptions) -> dict[str, Any]:
    is_kto = options.loss_type == "kto"
    if is_kto and options.train_on == "all":
        raise UsageError("kto scores only answers, so --train-on cannot be all. Leave it out.")
    model = open_model(model_in(options.model, read_weights=False), narrowed(options, EngineOptions), is_checked=True)
    model.require("data", "causal", "classifier", "seq2seq")
    if options.prompts:
        model.require("--prompts", "causal", "seq2seq")
    sources, _ = open_sources(options, prompts=options.prompts, kind=source_kind(model))
    if is_kto:
        for source in sources:
            source.require_labels()
    target = None if options.export is None else Location(options.export, cache_folder(options.cache_dir))
    if target:
        model.require("--export", "causal")
        sources[0].require("--export", "answers", "pairs")
        check_is_free(target)
    encoder = encoder_for(model, options)
    if sources[0].format.kind == "texts":
        encoder = LabelledEncoder(encoder, options)
    if options.prompts:
        prepared = [stored_prompts(each, encoder, options)[0] for each in sources]
    else:
        prepared = prepare_all(sources, encoder, options, labels="require" if is_kto else "drop false")
    if target and (seen := next((each.name for each in prepared if each.store.has_images), None)):
        raise UsageError(f"{seen} has images, and MDS shards hold only tokens. Leave out --export, and train on it.")
    shares_up_to = model.capabilities().shares_up_to
    prepared = counted_and_logged(prepared, shares_up_to)
    corpus = Corpus(prepared, options.seed, options.data_weights)
    budget = options.micro_batch_tokens or GPU_MICRO_BATCH_TOKENS

    report = dict(summary_of(prepared))
    report |= {"max_length": encoder.max_length, "model_shares_prefixes": shares_up_to > 0}
    report |= _packing(corpus, options, budget, shares_up_to)
    report["samples"] = [
        _sample(each, row, encoder, shares_up_to) | label
        for each in prepared
        for row, label in islice(_rows_to_show(each.store, by_label=is_kto), options.show)
    ]
    if is_kto:
        false = sum(not is_true for each in prepared for _, is_true in _kept_rows(each.store))
        report["labels"] = {"true": report["rows_kept"] - false, "false": false}
    if target:
        row_tokens = min(encoder.max_length, budget)
        pairs = sources[0].format.kind == "pairs"
        rows = export(corpus, target, row_tokens, report["stop_tokens"], encoder.vocabulary_hash, pairs=pairs)
        report["export"] = {"folder": target.name, "rows": rows, "examples": len(corpus)}
    return report


def _packing(corpus: Corpus, options: InspectOptions, budget: int, shares_up_to: int) -> dict[str, Any]:
    """Measures packing over the first steps. A step's last micro-batch holds the rest, so it counts as full."""
    plan = StepPlan(corpus, narrowed(options, StepOptions, num_train_epochs=1))
    tokens = room = padded = 0
    for number in range(1, min(plan.total, _STEPS_PACKED) + 1):
        examples = [as_computed(example, shares_up_to) for example in plan[number].examples]
        (micro_batches,) = pack(examples, budget, split=True)
        *full, last = (sum(tree.example.num_tokens for tree in trees) for trees in micro_batches)
        tokens += sum(full) + last
        room += sum(max(each, budget) for each in full) + last
        lengths = [len(sequence.tokens) for example in examples for sequence in example.sequences]
        padded += max(lengths) * len(lengths)
    return {
        "steps_per_epoch": plan.total,
        "micro_batch_tokens": budget,
        "packing_efficiency": tokens / room,
        "padded_efficiency": tokens / padded,
    }


def _kept_rows(store: Store) -> Iterator[tuple[int, bool]]:
    """The number of each kept row, and False if it is labelled so."""
    for row in range(store.num_rows):
        if examples := store.examples_of(row):
            yield row, store.rejected(examples[0]) != LABELLED_FALSE


def _rows_to_show(store: Store, *, by_label: bool) -> Iterator[tuple[int, dict[str, bool]]]:
    """With `by_label`, the rows alternate between the labels, since a file may be sorted by them."""
    if not by_label:
        return ((row, {}) for row, _ in _kept_rows(store))
    true = ((row, {"label": True}) for row, is_true in _kept_rows(store) if is_true)
    false = ((row, {"label": False}) for row, is_true in _kept_rows(store) if not is_true)
    return filter(None, chain.from_iterable(zip_longest(true, false)))


def _sample(prepared: Prepared, number: int, encoder: Encoder, shares_up_to: int) -> dict[str, Any]:
    """A row's first example, as stretches of text that are scored or not."""
    row = prepared.store.row(number)
    example = as_computed(row.examples[0], shares_up_to)
    sequences = []
    for index, (sequence, segment) in enumerate(zip(example.sequences, example.segments, strict=True)):
        tokens, stretches = sequence.tokens, list(_stretches(sequence, encoder))
        side = None
        if row.rejected > 0:
            side = "rejected" if index >= len(example.segments) - row.rejected else "chosen"
        sequences.append({"side": side, "tokens": len(tokens), "shared": segment.start, "stretches": stretches})
    return {"source": prepared.name, "row": number + 1, "sequences": sequences}


def _stretches(sequence: TokenSequence, encoder: Encoder) -> Iterator[dict[str, Any]]:
    """An image is a stretch of its own, with no text."""
    images = {at: image for image in sequence.images for at in range(image.start, image.stop)}
    places = range(len(sequence.tokens))
    for (image, scored), group in groupby(places, lambda at: (images.get(at), bool(sequence.weights[at]))):
        tokens = sequence.tokens[list(group)].tolist()
        if image and isinstance(image.inputs, Pixels):
            yield {"text": "", "scored": False, "image": image.inputs.description() | {"tokens": len(tokens)}}
        else:
            yield {"text": encoder.tokenizer.decode(tokens, clean_up_tokenization_spaces=False), "scored": scored}
