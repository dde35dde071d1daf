"""Labelled texts. Their labels are counted first, since those decide the model's head."""

from collections.abc import Sequence

from packtrain.data.label_counts import LabelCounts, count_labels
from packtrain.data.preparation import Prepared, prepare
from packtrain.data.sources import LabelledSource, Source, open_sources
from packtrain.data.tokenize.encoding import Encoder
from packtrain.data.tokenize.labelled import LabelledEncoder
from packtrain.methods.classify.labels import SINGLE, Targets, choose_targets
from packtrain.methods.classify.options import ClassifyOptions
from packtrain.methods.data import MethodData, Spec
from packtrain.models.classes import Classes


class LabelledData(MethodData):
    kinds = ("causal", "classifier", "encoder")
    splits_examples = False
    options: ClassifyOptions
    targets: Targets
    _counts: LabelCounts | None = None

    def open(self) -> tuple[list[Source], list[Source]]:
        sources, evaluated = open_sources(self.options, self.options.eval_data, kind=LabelledSource)
        self._counts = count_labels(sources, self.options)
        return sources, evaluated

    def model_to_train(self, model: Spec) -> Spec:
        if self._counts is None:  # a plan without data; the number of classes hardly matters to it
            return model.with_classes(model.classes or Classes(("0", "1"), SINGLE))
        if not hasattr(self, "targets"):
            self.targets = choose_targets(self._counts, self.options, model.classes)
        return model.with_classes(self.targets.classes)

    def prepare(self, sources: Sequence[Source], encoder: Encoder) -> list[Prepared]:
        labelled = LabelledEncoder(encoder, self.options, self.targets)
        found = [prepare(source, labelled, self.options, labels="keep") for source in sources]
        for each in found:
            each.require_rows("has no row left", "Give rows with a text and a label", encoder.max_length)
        return found
