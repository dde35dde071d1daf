"""One reward function, and the arguments that it is given."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from packtrain.data.formats.documents import Call
from packtrain.errors import UsageError, quoted
from packtrain.methods.user_code.calling import Keywords, file_of, name_of

if TYPE_CHECKING:  # their modules would import torch
    from packtrain.data.prompts import Prompt
    from packtrain.methods.episodes.session import Session

Row: TypeAlias = "Prompt"

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


class Completion(NamedTuple):
    """An episode, as the rewards see it. The three texts are those of the model's last turn."""

    row: Row
    text: str  # without special tokens
    token_ids: list[int]
    messages: list[dict[str, Any]]  # what a function is given for a chat
    readable: str  # the text, less any reasoning and calls that only special tokens set apart
    answer: str | None  # the content alone; None if the episode was cut off
    session: "Session | None" = None
    calls: tuple[Call, ...] = ()

    @property
    def given(self) -> list[dict[str, Any]] | str:
        return self.text if isinstance(self.row.given, str) else self.messages

    @property
    def environment(self) -> Any:
        return self.session and self.session.environment


class Reward:
    may_fail_on_a_row = True  # or else its errors are the run's own, such as running out of memory
    limits_its_time = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = name_of(function)
        self.file = file_of(function)
        self._keywords = Keywords(function)
        if not self._keywords.suffice:
            raise UsageError(f"The reward {self.name} is called with keywords. Remove the / from its signature.")

    def check(self, rows: Sequence[Row], columns: Collection[str]) -> None:
        for name in self._keywords.needed:
            if name not in _ALWAYS_GIVEN and name not in columns:
                raise UsageError(
                    f"The reward {self.name} needs {name!r}, and {listing(columns)}. Name its arguments after those, "
                    "or prompts, completions or completion_ids."
                )

    def arguments(self, batch: Sequence[Completion], columns: Collection[str], **others: Any) -> dict[str, Any]:
        """The keyword arguments that the function takes. They are copies, so it may change them."""
        sees = self._keywords.takes_any("prompts", "image", "images")
        rows = [each.row.with_pictures() if sees else each.row for each in batch]
        lists = {name: [row.columns.get(name) for row in rows] for name in columns} | {
            "prompts": [row.given for row in rows],
            "completions": [each.given for each in batch],
            "completion_ids": [each.token_ids for each in batch],
        }
        if batch[0].environment is not None:
            lists["environments"] = [each.environment for each in batch]
        return self._keywords.among(lists | others)


def listing(columns: Collection[str]) -> str:
    names = [quoted(name) for name in columns]
    return f"the data's columns are {', '.join(names[:20])}" if names else "the data has no other column"
