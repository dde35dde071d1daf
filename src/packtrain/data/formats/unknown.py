"""Refuses the fields that were not understood, since leaving one out could change what is learnt."""

import re
from collections.abc import Collection

from packtrain.data.formats.fields import Fields, as_flag, keys_of
from packtrain.data.formats.names import MEDIA
from packtrain.data.rows import column_key

# Written without underscores, to match both camelCase and snake_case.
_BOOKKEEPING = frozenset(
    (
        # Identity, order and time
        *("id", "uuid", "uid", "index", "idx", "turn", "step", "position", "object", "messagetype", "turnidentifier"),
        *("time", "date", "datetime", "timestamp", "tstamp", "ts", "created", "updated", "duration", "latency"),
        # What an API adds to a message
        *("signature", "thoughtsignature", "encryptedcontent", "extracontent", "providerspecificfields", "caller"),
        *("status", "state", "cachecontrol", "cachepoint", "annotations", "citations", "logprobs", "parsed"),
        *("parsedarguments", "usage", "usagemetadata", "responsemetadata", "tokens", "tokencount", "tokencounter"),
        *("model", "modelname", "modelversion", "provider", "systemfingerprint", "servicetier", "temperature", "topp"),
        *("finishreason", "stopreason", "stopsequence", "stopdetails", "endturn", "eot", "closed", "contenttype"),
        # What public datasets add: provenance, language and moderation
        *("source", "agent", "metadata", "meta", "markdown", "language", "lang", "locale", "country", "hashedip"),
        *("header", "redacted", "toxic", "flagged", "moderation", "openaimoderation", "detoxify"),
        *("detoxifymoderation", "safetyratings", "contentfilterresults"),
    )
)
_BOOKKEEPING_ENDING = re.compile(
    r"(?i:[_ -](ids?|uuid|index|idx|at|time|date|timestamp|ms|tokens|count))$|[a-z](Ids?|ID|Index|At|Time|Ms|Tokens)$"
)
_ABOUT_THE_LOSS = re.compile("mask|loss|train|weight")
_MOST_NAMED = 10
_OFF_BY_DEFAULT = ("prefix", "partial", "ipython")  # switches that Mistral's, Kimi's and torchtune's turns spell out
_MEDIA = {*MEDIA, "imageurl", "inputaudio", "document", "file", "inlinedata", "filedata"}


def is_bookkeeping(key: object, value: object) -> bool:
    name = column_key(key).replace("_", "")
    if name in ("metadata", "meta"):
        return not any(map(_ABOUT_THE_LOSS.search, keys_of(value)))
    if name in _OFF_BY_DEFAULT:
        return as_flag(value) is False
    return name in _BOOKKEEPING or bool(_BOOKKEEPING_ENDING.search(str(key)) and not _ABOUT_THE_LOSS.search(name))


def refuse_unknown(fields: Fields) -> None:
    """Refuses the unread fields of a turn, part, call or tool. Mere bookkeeping is noted as ignored."""
    if fields.is_all_read or not fields.scope.refuses_unknown:
        return
    unknown = []
    for key, value in fields.unread.items():
        if not fields.is_set(name := column_key(key)):
            continue
        if is_bookkeeping(key, value):
            fields.scope.unread.add(fields.address(name))
        else:
            unknown.append(name)
    if not unknown:
        return
    del unknown[_MOST_NAMED:]
    first, *others = map(fields.spelling, unknown)
    if unknown[0].replace("_", "") in _MEDIA:
        problem = "is set, and only text and the images of a user's turn can be read"
    else:
        problem = "is not understood, and could change what is learnt"
    if others:
        problem += f" (also unknown: {', '.join(others)})"
    raise fields.error(first, problem, f"Remove it, or add {fields.ignoring(*unknown)} to ignore it")


def refuse_set(fields: Fields, names: Collection[str], reason: str) -> None:
    """Refuses known fields that cannot be honoured here."""
    for name in fields.all_set(names):
        remedy = f"{reason}; add {fields.ignoring(name)} to ignore it"
        raise fields.error(fields.spelling(name), "is set, and would be left out", remedy)
