"""No part of a prompt is lost, or run into the next."""

import json

import pytest

from packtrain import UsageError
from tests.support.data import sides_of

TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize("completion", [TURNS, json.dumps(TURNS)])
def test_a_plain_prompt_that_the_answers_own_turns_lack_is_refused(completion):
    row = {"prompt": "Write a chat as JSON: ", "completion": completion}
    with pytest.raises(UsageError, match=r"prompt is not among the turns .* add --columns prompt=,messages=completion"):
        sides_of([row])
    assert sides_of([row], columns="prompt=,messages=completion") == sides_of([{"messages": TURNS}])


def test_a_prompt_that_a_pairs_own_turns_lack_can_be_ignored():
    pair = {"chosen": TURNS, "rejected": [TURNS[0], {"role": "assistant", "content": "c"}]}
    with pytest.raises(UsageError, match=r"add --columns question=\."):
        sides_of([pair | {"question": "Which?"}])
    assert sides_of([pair | {"question": "Which?"}], columns="question=") == sides_of([pair])


BLOCKS = [{"text": "You are Wick."}, {"text": "Be brief."}]


@pytest.mark.parametrize("system", [BLOCKS, {"parts": BLOCKS}])
def test_the_blocks_of_a_system_prompt_stay_apart(system):
    ((chat,),) = sides_of([{"system": system, "messages": TURNS}])
    assert chat.turns[0].content == "You are Wick.\n\nBe brief."
