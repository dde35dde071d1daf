"""The rows of a classifier: a text, two texts or a chat, each with a label unless it is only to be scored."""

from collections.abc import Sequence
from dataclasses import dataclass

from packtrain.data.formats import names
from packtrain.data.formats.columns import Column
from packtrain.data.formats.detection import Sample
from packtrain.data.formats.documents import Content, Document, Text, as_context
from packtrain.data.formats.fields import Fields, Scope, columns_flag
from packtrain.data.formats.format import Format
from packtrain.data.formats.labels import label_in
from packtrain.data.formats.unknown import refuse_set
from packtrain.data.rows import ClassName, Row, column_key
from packtrain.errors import UsageError, quoted

_PAIRS = (
    *(("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("question", "sentence"), ("text1", "text2"), ("text_a", "text_b")),
)
_SINGLES = (*names.CHATS, "text", "sentence")
_LABELS = ("label", "labels")
_MOST_LISTED = 20

COLUMNS = frozenset((*(name for pair in _PAIRS for name in pair), *_SINGLES, *_LABELS))


@dataclass(frozen=True)
class LabelledFormat(Format):
    """`prompt` is the column of the text or the chat."""

    second: str | None = None  # the column of a second text
    class_names: tuple[str, ...] = ()  # as `datasets` declares them for the label's column

    def read(self, row: Row) -> Document:
        fields = self._fields(row, Scope(self.ignored, reads_masks=False))
        refuse_set(fields, self.passed_over, "The file's first rows are of a format without it")
        refuse_set(fields, names.IMAGES, "A classifier takes only text")
        sides, label = self._inputs(fields), self._label(fields)
        document = Document(sides, row.place, fields.unread, is_prompt=True, unread_within=fields.scope.unread)
        return document._replace(target=label, dropped=None if sides else "empty text")

    def _label(self, fields: Fields) -> str | tuple[str, ...] | None:
        found = [label for column in self.labels if (label := label_in(fields, column)) is not None]
        if len(set(found)) > 1:
            raise fields.error("labels", "differs from label", "Say which to use, as in --columns label=labels")
        return found[0] if found else None

    def _inputs(self, fields: Fields) -> tuple[Content, ...]:
        assert self.prompt is not None
        columns = [self.prompt, *filter(None, [self.second])]
        for column in columns:
            if not fields.has_column(column):
                fields.first_of(column)  # which refuses the row
        if self.prompt in names.CHATS:
            chats = self._chats(fields) if fields.is_set(self.prompt) else ()
            return tuple(chat._replace(turns=as_context(chat.turns)) for chat in chats)
        texts = [fields.text(column) for column in columns]
        return tuple(map(Text, texts)) if all(map(str.strip, texts)) else ()


def labelled_format_of(rows: Sequence[Row], columns: Sequence[Column], name: str) -> LabelledFormat:
    sample = Sample(rows, columns, name)
    prompt, second = _input_columns(sample, rows, name)
    labels = tuple(each for each in _LABELS if each in sample.given) or _LABELS
    values = [value for column in labels for value in sample.values.get(column, ())]
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    class_names = next((item.names for item in items if isinstance(item, ClassName)), ())
    called = "chats" if prompt in names.CHATS else "pairs of texts" if second else "texts"
    unseen = () if second or sample.given & {*_SINGLES} else ("text_pair",)
    format = LabelledFormat(
        called, "texts", prompt, labels=labels, passed_over=unseen, second=second, class_names=class_names
    )
    return sample.applied_to(format)


def _input_columns(sample: Sample, rows: Sequence[Row], name: str) -> tuple[str, str | None]:
    if "text_pair" not in sample.given and (given := [each for each in _SINGLES if each in sample.given]):
        return given[0], "text_pair" if given[0] == "text" and "text_pair" in sample.values else None
    singles = sample.present(_SINGLES)
    if "text_pair" in sample.given and (texts := [each for each in singles if each not in names.CHATS]):
        return texts[0], "text_pair"
    pairs = [pair for pair in _PAIRS if all(each in sample.values for each in pair)]
    if len(pairs) == 1 and {*singles} <= {*pairs[0]} and "text_pair" not in sample.given:
        return pairs[0]
    if not pairs and singles and (len(singles) == 1 or singles[0] in names.CHATS):  # `text` is then the chat, rendered
        return singles[0], None
    problem = "several columns could be the text" if pairs or singles else "no column is known as a text or a chat"
    raise UsageError(f"{name}: {problem}. {labelled_advice(rows)}.")


def labelled_advice(rows: Sequence[Row]) -> str:
    """Lists the columns, with a mapping that takes the longest as the text and the least varied as the label."""
    seen = list(dict.fromkeys(key for row in rows for key in row.fields))
    cells = {key: [str(row.fields.get(key, "")) for row in rows] for key in seen}
    text = max(seen, key=lambda key: sum(map(len, cells[key])), default="NAME")
    others = [key for key in seen if key != text]
    label = min(others, key=lambda key: (column_key(key) not in _LABELS, len(set(cells[key]))), default="NAME")
    listed = ", ".join(map(quoted, seen[:_MOST_LISTED])) + ", ..." * (len(seen) > _MOST_LISTED)
    return (
        f"The columns are {listed}. Say which to use, as in {columns_flag(f'text={text}', f'label={label}')}; "
        "text_pair names a second text, messages a chat, and a number a column of a table with no header"
    )
