"""What a classifier predicts. Its config says so, as in transformers: by its class, `id2label` and `problem_type`."""

import copy
from typing import Any, Literal, NamedTuple

from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from packtrain.errors import UsageError

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]


class Classes(NamedTuple):
    names: tuple[str, ...]  # in the order of the logits
    problem_type: ProblemType

    @property
    def settings(self) -> dict[str, Any]:
        """The keys of a config."""
        return {
            "id2label": dict(enumerate(self.names)),
            "label2id": {name: index for index, name in enumerate(self.names)},
            "problem_type": self.problem_type,
        }

    def __str__(self) -> str:
        shown = ", ".join(self.names[:5]) + (", ..." if len(self.names) > 5 else "")
        return f"{self.problem_type.replace('_', ' ')} ({shown})"


def usual_problem(labels: int) -> ProblemType:
    """What transformers assumes of a model that states no `problem_type`."""
    return "regression" if labels == 1 else "single_label_classification"


def classes_of(config: Any) -> Classes | None:
    """None unless the config is that of a `...ForSequenceClassification`."""
    if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return None
    names = tuple(str(name) for _, name in sorted(config.id2label.items()))
    return Classes(names, config.problem_type or usual_problem(len(names)))


def classifier_config(config: PreTrainedConfig, classes: Classes, name: str) -> PreTrainedConfig:
    """A copy of the config of the model `name`, as that of a classifier."""
    architecture = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type)
    if architecture is None:
        raise UsageError(
            f"{name} has model type {config.model_type!r}, for which transformers has no class for sequence "
            "classification, so nothing could load the result. Choose a model of another family."
        )
    config = copy.deepcopy(config)
    for key, value in (classes.settings | {"architectures": [architecture]}).items():
        setattr(config, key, value)
    return config
