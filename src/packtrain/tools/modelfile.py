"""The Modelfile with which Ollama imports a GGUF file."""

import logging

from transformers import PreTrainedTokenizerBase

from packtrain.errors import quoted
from packtrain.models.hf.pretrained import Pretrained
from packtrain.tools.gguf import GGUF

logger = logging.getLogger(__name__)

_PROBE = "packtrain-system-probe"


def modelfile(source: Pretrained) -> str:
    tokenizer = source.tokenizer
    ends = [str(tokenizer.decode([token])) for token in source.end_tokens if 0 <= token < len(tokenizer)]
    directives = [("PARAMETER stop", stop) for stop in dict.fromkeys([*ends, *source.stop_texts])]
    directives.append(("SYSTEM", _default_system(tokenizer)))
    return f"FROM ./{GGUF}\n" + "".join(_line(name, text) for name, text in directives if text)


def _line(directive: str, text: str) -> str:
    """A Modelfile has no escapes: a value ends at the first line that ends with its closing quotes."""
    is_printable = text.replace("\n", "").isprintable()
    if is_printable and '"' not in text:
        return f'{directive} "{text}"\n'
    may_end_early = "\n" in text and (text.startswith('"') or '"""' in text)
    if is_printable and not may_end_early:
        return f'{directive} """{text}"""\n'
    logger.warning("A Modelfile cannot hold %s %s. Send it with each request.", directive, quoted(text))
    return ""


def _default_system(tokenizer: PreTrainedTokenizerBase) -> str:
    """The system prompt that the chat template adds to a chat without one. Ollama's own templates would omit it."""
    user = {"role": "user", "content": "Hi"}
    try:
        plain = str(tokenizer.apply_chat_template([user], tokenize=False))
        probed = str(tokenizer.apply_chat_template([{"role": "system", "content": _PROBE}, user], tokenize=False))
    except Exception:  # there is no template, or it refuses a system turn in a way of its own
        return ""
    before, found, after = probed.partition(_PROBE)
    if found and plain.startswith(before) and plain[len(before) :].endswith(after):
        return plain[len(before) :].removesuffix(after)
    return ""
