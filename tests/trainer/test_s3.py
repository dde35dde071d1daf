"""A run on S3 is the run that a folder would hold, whatever the server and other jobs do."""

import json
import os
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import boto3
import pytest
from boto3.s3.transfer import TransferConfig
from botocore.config import Config

from packtrain import Engine, UsageError, dpo, sft
from packtrain.errors import TrainingError
from packtrain.rank_info import this_machine
from packtrain.storage.bucket import Bucket
from packtrain.trainer.run_dir.outputs import lease
from packtrain.trainer.run_dir.outputs.s3 import S3Output
from tests.support import preferences, tiny
from tests.support.faults import assert_same_run, die_in_step, on_call
from tests.support.runs import metrics_of


@pytest.fixture
def job(job, s3, tmp_path):
    return job | {"output_dir": s3.url, "cache_dir": tmp_path / "cache", "save_steps": 3}


@pytest.fixture
def assert_equals_a_local_run(s3, tmp_path):
    def check(job, method=sft):
        method(**job | {"output_dir": tmp_path / "local"})
        assert_same_run(s3.download(tmp_path / "remote"), tmp_path / "local")
        assert not list((tmp_path / "cache/outputs").iterdir())

    return check


def held_by(machine, process):
    return json.dumps({"job": "other", "machine": machine, "process": process})


def test_a_run_resumes_from_s3_as_an_unbroken_local_one(job, s3, tmp_path, assert_equals_a_local_run):
    die_in_step(5, **job, save_total_limit=2)
    assert sft(output_dir=f"{s3.url}/", resume=True)["step"] == 8
    assert_equals_a_local_run(job | {"save_total_limit": 2})
    local = {file.relative_to(tmp_path / "local").as_posix() for file in (tmp_path / "local").rglob("*.*")}
    assert set(s3.keys()) == local - {".lock", ".packtrain.json"}
    assert s3.puts.count("checkpoint-3/state.json") == 1
    last = max(at for at, key in enumerate(s3.puts) if key.startswith("checkpoint-3/"))
    assert s3.puts[last] == "checkpoint-3/state.json"
    assert "metrics.jsonl" in s3.puts[:last]
    with pytest.raises(UsageError, match=f"{s3.url} already holds a run"):
        sft(**job)


@pytest.mark.slow
def test_an_evaluation_that_a_finished_run_makes_up_reaches_s3(job, s3, tmp_path):
    sft(**job)
    last = sft(**job, resume=True, eval_data=tiny.chats(3))
    assert "eval_loss" in last
    assert metrics_of(s3.download(tmp_path / "remote"))[7:] == [last]


@pytest.mark.slow
def test_dpo_keeps_its_reference_and_its_adapter_on_s3(job, tmp_path, assert_equals_a_local_run):
    job |= {"data": tiny.write_jsonl(tmp_path / "pairs.jsonl", preferences.pairs(20)), "lora_r": 4}
    die_in_step(5, dpo, **job)
    dpo(**job, resume=True)
    assert_equals_a_local_run(job, dpo)


@pytest.mark.slow
def test_the_local_disk_holds_no_old_checkpoints(job, tmp_path, monkeypatch):
    die_in_step(3, **job | {"save_steps": 1})
    (left := tmp_path / "cache/outputs/of-a-killed-job").mkdir()
    (left / "model.safetensors").touch()
    counts = []
    on_call(
        monkeypatch, S3Output, "deliver", range(9), lambda *_: counts.append(len([*tmp_path.rglob("*.safetensors")]))
    )
    sft(output_dir=job["output_dir"], resume=True)
    assert counts == [2] * 6


@pytest.mark.slow
@pytest.mark.parametrize("file", ["optimizer.safetensors", "state.json"])
def test_a_server_that_fails_during_an_upload_costs_only_that_checkpoint(job, s3, assert_equals_a_local_run, file):
    is_down = threading.Event()

    def fails(method, key):
        if key == f"checkpoint-6/{file}":
            is_down.set()
        return is_down.is_set()

    s3.fails = fails
    with pytest.raises(TrainingError, match=f"Check the connection.*Step 3 is saved.*--output-dir {s3.url} --resume"):
        sft(**job, save_total_limit=1)
    s3.fails = lambda *_: False
    assert s3.folders() == ["checkpoint-3", "checkpoint-6"]
    s3.put(".lease", held_by(this_machine(), ended_process()))  # as it would be, had this process ended
    for key in ("checkpoint-6/large.safetensors", "another tool's"):
        s3.client.create_multipart_upload(Bucket=s3.bucket, Key=f"runs/one/{key}")
    sft(output_dir=s3.url, resume=True, save_steps=100, save_total_limit=9)
    assert s3.folders() == ["checkpoint-3", "checkpoint-8"]
    uploads = s3.client.list_multipart_uploads(Bucket=s3.bucket)["Uploads"]
    assert [each["Key"] for each in uploads] == ["runs/one/another tool's"]
    assert_equals_a_local_run(job)


@pytest.mark.parametrize("how", ["fails", "loses_the_answer"])
def test_a_request_that_fails_once_is_sent_again(job, s3, assert_equals_a_local_run, how):
    seen = set()
    setattr(s3, how, lambda *request: request not in seen and not seen.add(request))
    sft(**job)
    setattr(s3, how, lambda *_: False)
    assert_equals_a_local_run(job)


@pytest.mark.slow
def test_a_damaged_checkpoint_is_set_aside_but_one_that_cannot_be_fetched_is_not(job, s3, assert_equals_a_local_run):
    die_in_step(8, **job)
    s3.fails = lambda _, key: key == "checkpoint-6/model.safetensors"
    with pytest.raises(UsageError, match=r"cannot be used.*Check the connection"):
        sft(**job, resume=True)
    s3.fails = lambda *_: False
    s3.put("checkpoint-6/model.safetensors", b"cut")
    sft(**job, resume=True)
    assert s3.get("damaged-checkpoint-6/model.safetensors") == b"cut"
    assert_equals_a_local_run(job)


@pytest.mark.slow
def test_a_checkpoint_that_lost_its_state_is_kept_and_named(job, s3, caplog, assert_equals_a_local_run):
    die_in_step(8, **job)
    weights, state = s3.get("checkpoint-6/model.safetensors"), s3.get("checkpoint-3/state.json")
    for step in (3, 6):
        s3.client.delete_object(Bucket=s3.bucket, Key=f"runs/one/checkpoint-{step}/state.json")
    with pytest.raises(UsageError, match=r"checkpoint-6 is damaged: state\.json is missing"):
        sft(**job, resume=True)
    s3.put("checkpoint-3/state.json", state)
    sft(**job, resume=True)
    assert "checkpoint-6 is kept as damaged-checkpoint-6" in caplog.text
    assert s3.get("damaged-checkpoint-6/model.safetensors") == weights
    assert_equals_a_local_run(job)


@pytest.fixture(params=["refuses", "ignores"])
def plain_store(request, s3, monkeypatch):
    """It has no conditional writes, and rejects the checksums that botocore adds by default."""
    moto, requests = s3._moto, []

    def server(asked, respond):
        conditions = [key for key in ("HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH") if key in asked]
        has_checksum = "HTTP_X_AMZ_SDK_CHECKSUM_ALGORITHM" in asked
        if asked["REQUEST_METHOD"] == "PUT" and (has_checksum or (conditions and request.param == "refuses")):
            requests.append(asked["wsgi.input"].read(int(asked["CONTENT_LENGTH"])))
            status, code = ("403 Forbidden", "SignatureDoesNotMatch") if has_checksum else ("501 No", "NotImplemented")
            respond(status, [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        return moto({key: value for key, value in asked.items() if key not in conditions}, respond)

    s3._moto = server
    s3.client = boto3.Session().client("s3", config=Config(request_checksum_calculation="when_required"))
    monkeypatch.setattr(lease, "SETTLING_SECONDS", 0)
    return requests


def test_a_store_without_conditional_writes_or_checksums_holds_a_run(job, plain_store, assert_equals_a_local_run):
    sft(**job)
    assert len(plain_store) <= 1
    assert_equals_a_local_run(job)


def test_on_such_a_store_the_later_write_wins_the_lease(s3, plain_store, monkeypatch):
    monkeypatch.setattr(lease, "time", SimpleNamespace(sleep=lambda _: s3.put(".lease", held_by("another", 1))))
    assert not lease.Lease(s3.url).acquire()


def ended_process():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        return process.pid


def test_a_second_job_is_refused_while_the_first_runs(job, monkeypatch, assert_equals_a_local_run):
    def second(*_):
        with pytest.raises(UsageError, match="Another job is training"):
            sft(**job, resume=True)

    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.2)
    on_call(monkeypatch, Engine, "step", [5], second)
    sft(**job)
    assert_equals_a_local_run(job)


def test_of_two_jobs_that_start_at_once_one_gets_the_lease(s3, monkeypatch):
    first, second, results = lease.Lease(s3.url), lease.Lease(s3.url), []
    on_call(monkeypatch, Bucket, "replace", [1], lambda *_: results.append(second.acquire()))
    assert [first.acquire(), *results] == [False, True]


def test_a_conflict_that_nobody_won_does_not_cost_the_lease(s3):
    moto, conflicts = s3._moto, [b"<Error><Code>ConditionalRequestConflict</Code><Message>Retry</Message></Error>"]

    def server(request, respond):
        if request["REQUEST_METHOD"] != "PUT" or not conflicts:
            return moto(request, respond)
        request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
        respond("409 Conflict", [("Content-Type", "application/xml")])
        return [conflicts.pop()]

    s3._moto = server
    assert lease.Lease(s3.url).acquire()
    assert not conflicts


def test_a_large_upload_whose_last_answer_is_lost_is_sent_again(s3, tmp_path, monkeypatch):
    parts = TransferConfig(multipart_threshold=5 << 20, multipart_chunksize=5 << 20)
    monkeypatch.setattr("packtrain.storage.bucket._TRANSFER", parts)
    (file := tmp_path / "large").write_bytes(bytes(10 << 20))
    moto, posts = s3._moto, []

    def server(request, respond):  # unlike moto, a server may forget an upload once it is complete
        if len(posts) != 3 or "uploadId" not in request["QUERY_STRING"]:
            return moto(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        respond("404 Not Found", [("Content-Type", "application/xml")])
        return [b"<Error><Code>NoSuchUpload</Code><Message>No such upload</Message></Error>"]

    s3._moto = server
    s3.loses_the_answer = lambda method, key: method == "POST" and not posts.append(key) and len(posts) == 2
    Bucket(s3.url).upload(file, "large")
    assert len(posts) == 5  # the start, the lost completion and its retry, then a new start and completion
    assert s3.get("large") == file.read_bytes()


def test_a_listing_goes_on_past_its_first_page(s3, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    bucket, files = Bucket(s3.url), [f"checkpoint-{step}/state.json" for step in range(5)]
    assert bucket.entries() == bucket.files("") == []
    for file in files:
        s3.put(file, b"")
    assert len(s3.keys()) == 2
    assert (bucket.files("checkpoint-"), bucket.entries()) == (files, [file.partition("/")[0] for file in files])


def test_only_the_unfinished_uploads_of_a_run_are_aborted(s3):
    Bucket(s3.url).abort_uploads(["large"])
    for key in ("runs/one/another tool's", "runs/one/large", "runs/one/large", "runs/two/large"):
        s3.client.create_multipart_upload(Bucket=s3.bucket, Key=key)
    Bucket(s3.url).abort_uploads(["large"])
    left = s3.client.list_multipart_uploads(Bucket=s3.bucket)["Uploads"]
    assert [each["Key"] for each in left] == ["runs/one/another tool's", "runs/two/large"]


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("AWS_PROFILE", "lab", r"profile \(lab\) could not be found"),
        ("AWS_SECRET_ACCESS_KEY", "", "Partial credentials"),
        ("AWS_ENDPOINT_URL", "no scheme", "Invalid endpoint"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(job, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UsageError, match=f"cannot be used.*{message}.*Check the connection"):
        sft(**job)


def test_a_server_that_hangs_up_is_an_os_error(s3):
    s3._moto = lambda request, respond: request["werkzeug.socket"].shutdown(socket.SHUT_RDWR) or 1 / 0
    with pytest.raises(OSError, match="Connection was closed"):
        Bucket(s3.url).entries()


@pytest.mark.parametrize(("holder", "waits"), [("ended here", False), ("running here", True), ("elsewhere", True)])
def test_a_lease_that_nobody_renews_is_taken_over(s3, monkeypatch, caplog, holder, waits):
    caplog.set_level("INFO", "packtrain")
    process = os.getpid() if holder == "running here" else ended_process()
    s3.put(".lease", held_by("another" if holder == "elsewhere" else this_machine(), process))
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.3)
    read = Bucket.read
    monkeypatch.setattr(Bucket, "read", lambda *given: read(*given)._replace(age=0))
    assert lease.Lease(s3.url).acquire()
    assert ("Waiting up to" in caplog.text) == waits


@pytest.mark.parametrize("noticed", ["by the heartbeat", "at the next save"])
def test_a_job_that_has_lost_its_lease_stops_and_writes_nothing(job, s3, monkeypatch, noticed):
    leases, steps = [], []

    def take_over(*_):
        s3.put(".lease", held_by("another", 1))
        s3.puts.clear()
        if noticed == "by the heartbeat":
            with pytest.raises(TrainingError):
                leases[0].renew()

    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 999)
    on_call(monkeypatch, lease.Lease, "acquire", [1], leases.append)
    on_call(monkeypatch, Engine, "step", [1], take_over)
    on_call(monkeypatch, Engine, "step", range(9), lambda *_: steps.append(None))
    with pytest.raises(TrainingError, match="Another job has taken over"):
        sft(**job)
    assert (len(steps) == 1) == (noticed == "by the heartbeat")
    assert s3.puts == []
    assert json.loads(s3.get(".lease"))["job"] == "other"


@pytest.mark.parametrize(
    ("url", "message"),
    [("s3://missing/run", "bucket does not exist"), ("s3://key:hush@bucket/run", r"\*\*\*@bucket/run is more than")],
)
def test_a_bad_address_is_refused(job, url, message):
    with pytest.raises(UsageError, match=message):
        sft(**job | {"output_dir": url})


def test_a_prefix_that_holds_a_model_is_refused(job, s3):
    s3.put("config.json", b"{}")
    with pytest.raises(UsageError, match=r"already holds config\.json"):
        sft(**job)
    assert s3.keys() == ["config.json"]
