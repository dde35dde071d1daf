import pytest

from packtrain import Engine, UsageError, attach

ROW = {"prompt": "the", "completion": " red boat" * 20}


def test_a_long_row_is_trained_as_in_a_run_and_scored_in_part_only_on_request(model_folder, tmp_path):
    (whole,) = Engine(model_folder).logprobs([ROW])
    (part,) = Engine(model_folder, max_length=12, long_chats="cut").logprobs([ROW])
    assert 0 < len(part) < 12 < len(whole)
    assert part.tolist() == pytest.approx(whole[: len(part)].tolist(), abs=1e-5)

    engine = Engine(model_folder, max_length=12, learning_rate=0, share_weights=tmp_path / "s")
    try:
        engine.forward_backward([ROW])
        assert engine.step()["loss"] == pytest.approx(-part.mean().item(), abs=1e-5)
        with attach(tmp_path / "s") as attached, attach(tmp_path / "s", long_chats="cut") as cutting:
            assert len(cutting.logprobs([ROW])[0]) == len(part)
            for policy in (engine, attached):
                with pytest.raises(UsageError, match="Example 1 is longer than --max-length 12"):
                    policy.logprobs([ROW])
    finally:
        engine.close()
