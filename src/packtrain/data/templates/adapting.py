"""Prepares a chat's text for a template, so that each turn renders as what it means."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import groupby, takewhile

from packtrain.data.formats.documents import Call, Chat, Turn
from packtrain.data.templates.grammar import THINK_TAGS
from packtrain.data.templates.profile import TemplateProfile


def adapted(profile: TemplateProfile, chat: Chat) -> Chat:
    """Orders results, drops an answer's own end marker, puts its reasoning apart, and escapes turn markers."""
    turns = []
    for turn in _with_results_in_order(profile, chat.turns):
        if turn.role == "assistant":
            turn = _with_reasoning_apart(profile, _without_end_marker(profile, turn))
        turns.append(_escaped(profile, turn))
    tools, variables = chat.tools, chat.variables
    if tools and profile.escaper.is_needed(tools):
        tools = tuple(profile.escaper.nested(tools))
    if variables and profile.escaper.is_needed(variables):  # such as documents; a row may also set eos_token
        variables = {
            name: value if name.endswith("_token") else profile.escaper.nested(value)
            for name, value in variables.items()
        }
    return Chat(tuple(turns), tools, variables)


def _with_results_in_order(profile: TemplateProfile, turns: tuple[Turn, ...]) -> Sequence[Turn]:
    """Sorts the results of parallel calls into the calls' order, unless the template writes their ids."""
    if not any(turn.calls for turn in turns) or profile.writes_result_ids:
        return turns
    ordered: list[Turn] = []
    calls: list[Call] = []
    for is_result, group in groupby(turns, lambda turn: turn.role == "tool"):
        some = list(group)
        if not is_result:
            calling = list(takewhile(lambda turn: turn.calls, reversed(some)))
            calls = [call for turn in reversed(calling) for call in turn.calls]
        elif len(some) > 1:
            some = _in_order_of(calls, some)
        ordered += some
    return ordered


def _in_order_of(calls: Sequence[Call], results: list[Turn]) -> list[Turn]:
    """Sorts results by their ids, or else by their names. If neither matches, they stay as they are."""
    ids = {call.id: index for index, call in enumerate(calls) if call.id}
    if len(ids) == len(calls) and all(result.call_id in ids for result in results):
        return sorted(results, key=lambda result: ids[result.call_id or ""])
    positions: dict[str | None, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        positions[call.name].append(index)
    found = {positions[result.name].popleft(): result for result in results if positions[result.name]}
    return [found[index] for index in sorted(found)] if len(found) == len(results) else results


def _without_end_marker(profile: TemplateProfile, turn: Turn) -> Turn:
    """Removes a stop at the end of an answer's content, since the template writes one."""
    content = turn.content
    while (visible := content.rstrip()).endswith(profile.end_markers):
        content = visible.removesuffix(next(filter(visible.endswith, profile.end_markers)))
    return turn if content is turn.content else turn._replace(content=content)


def _with_reasoning_apart(profile: TemplateProfile, turn: Turn) -> Turn:
    """Moves a leading reasoning block out of the content, unless the template would write it the same way."""
    content = turn.content.lstrip()
    tags = profile.tags
    if turn.reasoning or not content.startswith((THINK_TAGS.opener, tags.opener)):
        return turn
    if content.startswith(THINK_TAGS.opener):
        block, closed, words = content.removeprefix(THINK_TAGS.opener).partition(THINK_TAGS.closer)
        if closed and profile.rewrites_think_tags:
            return turn._replace(content=words.lstrip(), reasoning=block.strip() or None)
    elif tags.closer in content and tags.space_after is not None:
        parsed = profile.grammar.parse(content)
        return turn._replace(content=parsed.content, reasoning=parsed.reasoning, calls=parsed.calls + turn.calls)
    return turn


def _escaped(profile: TemplateProfile, turn: Turn) -> Turn:
    escaper = profile.result_escaper if turn.role == "tool" else profile.escaper
    if escaper.is_needed(turn.content):
        turn = turn._replace(content=escaper.text(turn.content))
    others = turn.reasoning, turn.name, turn.call_id, turn.calls
    if any(others) and escaper.is_needed(others):
        reasoning, name, call_id = escaper.nested(others[:3])
        calls = tuple(Call(*escaper.nested(call)) for call in turn.calls)
        turn = turn._replace(reasoning=reasoning, name=name, call_id=call_id, calls=calls)
    return turn
