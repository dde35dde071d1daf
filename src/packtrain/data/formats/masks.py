"""Which turns and parts are trained, in the spellings of other trainers."""

from packtrain.data.formats.fields import Fields, as_flag, decoded
from packtrain.data.formats.names import ROLES
from packtrain.data.formats.parts import Part
from packtrain.data.formats.unknown import refuse_unknown
from packtrain.errors import quoted
from packtrain.wording import counted

# On a user's turn, a true value of these asks to train it (axolotl, LLaMA-Factory).
_REQUESTS = ("train", "training", "trainable", "train_on", "loss_weight", "loss_mask", "train_mask", "compute_loss")
# These scale a loss that only answers have, so 1 is neutral on any turn (OpenAI, ms-swift, slime).
_SCALES = ("weight", "loss", "loss_scale", "step_loss_mask")
_OFFSETS = {
    "text": ("train_detail", "training_detail", "train_details"),
    "reasoning": ("reasoning_train_detail", "reasoning_training_detail"),
}
_SWITCHES = (*_REQUESTS, *_SCALES, "masked", "mask", "label")
TURN_MASKS = (*_SWITCHES, *_OFFSETS["text"], *_OFFSETS["reasoning"])

# A row's columns that may be a list with an entry for each turn, where 1 means trained.
_LISTS = (*_REQUESTS, *_SCALES, "weights", "loss_weights", "loss_masks", "message_loss_mask", "train_on_turn")
_UNCLEAR_LISTS = ("mask", "masks", "masked", "turn_mask", "turn_masks", "train_turns", "mask_ranges")
ROW_MASKS = (*_LISTS, *_UNCLEAR_LISTS)


def with_masks(parts: list[Part], fields: Fields, *, is_answer: bool) -> list[Part]:
    """Applies the masks of a turn, or of a part, to what it holds."""
    if not fields.scope.reads_masks:
        fields.skip(*TURN_MASKS)
        return parts
    for name in fields.all_set(TURN_MASKS):
        if name in _SWITCHES:
            parts = with_mask(parts, fields, name, trained=_is_trained(fields, name), is_answer=is_answer)
            continue
        parts = _cut_at_offsets(parts, fields, name)
        if not is_answer:
            _check_context(fields, name, trained=any(part.trained for part in parts))
    return parts


def with_mask(parts: list[Part], fields: Fields, name: str, *, trained: bool, is_answer: bool) -> list[Part]:
    if not is_answer:
        _check_context(fields, name, trained=trained)
    if trained:
        return parts
    return [part._replace(trained=False) for part in parts or [Part("text")]]


def _is_trained(fields: Fields, name: str) -> bool:
    value = fields.get(name)
    is_boolean = str(value).lower() in ("true", "false")
    if name == "mask" or (name == "label" and not is_boolean):
        raise fields.error(
            name,
            f"is {quoted(value)}, which means different things to different trainers",
            f"Write train: true or false in its place, or add {fields.ignoring(name)} to ignore it",
        )
    flag = bool(fields.flag(name))  # there are no partial weights
    return not flag if name == "masked" else flag  # torchtune's is true where there is no loss


def _check_context(fields: Fields, name: str, *, trained: bool) -> None:
    """Refuses a request to train a turn that is not the assistant's.

    A scale of 1 is such a request only where another such turn has 0.
    """
    if name == "label" or f"user.{name}" in fields.scope.ignored:
        return
    is_uneven = fields.scope.context_marks.setdefault(name, trained) != trained
    if is_uneven or (trained and name not in _SCALES):
        raise fields.error(
            name,
            "marks the turns of a user, system or tool as trained, and only answers can be chosen",
            f"Add --columns user.{name}= to keep them as context; --train-on all then trains every turn",
        )


def _cut_at_offsets(parts: list[Part], fields: Fields, name: str) -> list[Part]:
    """Splits a part at axolotl's spans. They include `end_offset`, and text outside them is not trained."""
    kind = "text" if name in _OFFSETS["text"] else "reasoning"
    found = [at for at, part in enumerate(parts) if part.kind == kind]
    if len(found) != 1:
        raise fields.error(name, f"has offsets, and the turn's {kind} is not one string")
    whole = parts[found[0]]
    pieces = []
    done = 0
    for span in fields.objects(name):
        begin = span.get("begin_offset")
        end = span.get("end_offset")
        if type(begin) is not int or type(end) is not int or not done <= begin <= end <= len(whole.text):
            raise span.error(
                "begin_offset",
                f"and end_offset are {quoted(begin)} and {quoted(end)}, in a text of "
                f"{counted(len(whole.text), 'character')}",
                "Give spans inside the text, in order and with no overlap; a span includes its end_offset",
            )
        trained = bool(span.flag(span.first_of("train", "weight")))
        refuse_unknown(span)
        pieces.append(whole._replace(text=whole.text[done:begin], trained=False))
        done = end + 1
        pieces.append(whole._replace(text=whole.text[begin:done], trained=trained and whole.trained))
    pieces.append(whole._replace(text=whole.text[done:], trained=False))
    return [*parts[: found[0]], *(piece for piece in pieces if piece.text), *parts[found[0] + 1 :]]


def take_turn_lists(row: Fields, turns: int) -> dict[str, list[bool]]:
    """Reads and removes the row's columns that hold a mask for each turn."""
    lists = {}
    for name in row.all_set(_LISTS):
        entries = decoded(row.get(name))
        if not isinstance(entries, list):
            continue
        flags = [as_flag(entry) for entry in entries]
        if len(flags) != turns or None in flags:
            remedy = f"Correct that row, or add {row.ignoring(name)} to ignore that column"
            raise row.error(name, f"must hold a 0 or 1 for each of the chat's {counted(turns, 'turn')}", remedy)
        row.take(name)
        lists[name] = [bool(flag) for flag in flags]
    return lists


def refuse_row_masks(row: Fields) -> None:
    """Refuses the masks that are left once a chat has been read. NeMo's `mask` names the roles that have no loss."""
    for name in row.all_set(ROW_MASKS):
        value = decoded(row.get(name))
        if name == "mask" and isinstance(value, str | list):
            spoken = value.split(",") if isinstance(value, str) else value
            roles = {ROLES.get(str(each).strip().lower()) for each in spoken}
            if "user" in roles and roles <= {"user", "system", "tool"}:
                continue
        if name in _UNCLEAR_LISTS or isinstance(value, list):
            raise row.error(
                name,
                f"is {quoted(value)}, which may say what is trained, in a way that is not understood",
                f"Give the assistant's turns train: true or false, or add {row.ignoring(name)} to ignore that column",
            )
