"""Chooses how a model's rows are read, and how they become examples."""

from functools import partial

from packtrain.config.data import EncodingOptions
from packtrain.data.images.processing import ImageProcessor
from packtrain.data.sources import LabelledSource, ScoredSource, Source
from packtrain.data.tokenize.encoding import Encoder
from packtrain.data.tokenize.seq2seq import Seq2SeqEncoder
from packtrain.data.tokenize.whole_texts import WholeTextEncoder
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.processor import image_markers, image_token_of, load_processor, processor_settings


def source_kind(model: Pretrained) -> type[Source]:
    """A model with classes reads rows exactly as `classify` does."""
    if model.classes is None:
        return Source
    gives_scores = model.classes.problem_type == "regression" or len(model.classes.names) == 1
    return ScoredSource if gives_scores else LabelledSource


def encoder_for(source: Pretrained, options: EncodingOptions) -> Encoder:
    usual = source.tokenizer, options, source.length_limit(options.max_length), source.vocabulary
    if source.kind == "seq2seq":
        return Seq2SeqEncoder(*usual)
    if source.classes is None:
        return Encoder(*usual, _image_processor(source))
    return WholeTextEncoder(*usual, getattr(source.config.get_text_config(), "pad_token_id", None))


def _image_processor(source: Pretrained) -> ImageProcessor | None:
    if (placeholder := image_token_of(source)) is None:
        return None
    settings = processor_settings(source.files)
    return ImageProcessor(partial(load_processor, source), settings, placeholder, image_markers(source))
