"""Finds the token with which a completion comes to hold a stop text."""

from collections.abc import Callable, Sequence

Decode = Callable[..., str]  # a tokenizer's

_BROKEN = "\ufffd"
_MOST_UNSETTLED = 8  # tokens; after so many, the text is broken for good


class StopTexts:
    """It decodes only from and to the edges of characters.

    Some tokenizers lose a whole run of byte tokens to one that is cut, and some drop a text's first space.
    """

    def __init__(self, stops: Sequence[str], prompt: Sequence[int], decode: Decode) -> None:
        self._stops, self._decode = stops, decode
        tails = (list(prompt[-count:]) for count in range(1, _MOST_UNSETTLED))
        self._context = next((each for each in tails if _BROKEN not in self._text(each)), [])
        self._unsettled: list[int] = []
        self._settled = ""  # the end of the completion's text

    def first_in(self, tokens: Sequence[int]) -> int | None:
        """Takes the completion's next tokens."""
        text = self._with(tokens)
        if _BROKEN not in text[len(self._settled) :] and not self._holds(text):
            self._settle(tokens, text)
            return None
        for at, token in enumerate(tokens):
            if self._holds(text := self._with([token])):
                return at
            if text.endswith(_BROKEN) and len(self._unsettled) < _MOST_UNSETTLED:
                self._unsettled.append(token)
            else:
                self._settle([token], text)
        return None

    def _text(self, tokens: list[int]) -> str:
        return self._decode(tokens, skip_special_tokens=False)

    def _with(self, tokens: Sequence[int]) -> str:
        return self._settled + self._text([*self._context, *self._unsettled, *tokens])[len(self._text(self._context)) :]

    def _holds(self, text: str) -> bool:
        return any(stop in text for stop in self._stops)

    def _settle(self, tokens: Sequence[int], text: str) -> None:
        self._context = [] if text.endswith(_BROKEN) else [*self._unsettled, *tokens]
        self._unsettled, self._settled = [], text[-max(map(len, self._stops)) :]
