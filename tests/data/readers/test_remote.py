"""S3 and HTTP, from servers on loopback."""

import gzip
import json
import os
import threading
import time
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import aiohttp
import boto3
import numpy as np
import openpyxl
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from moto.server import ThreadedMotoServer

from packtrain import UsageError
from packtrain.cli.main import main
from packtrain.data.readers import locations, mds
from packtrain.data.sources import open_sources
from packtrain.storage.s3_settings import S3_ATTEMPTS
from tests.support import tiny
from tests.support.data import options_of, plain, prepare, rows_of
from tests.support.faults import full_disk
from tests.support.runs import contents_of, repeatable_metrics_of
from tests.support.s3 import serving

KEY, SECRET = "AKIAEXAMPLEEXAMPLE00", "dummy/secret$for-the-tests-only"


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """No setting of this machine's can send a request anywhere else."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "S3_"))}
    environment = {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}
    environment |= {"NETRC": str(tmp_path / "netrc")}
    environment |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1", "no_proxy": "127.0.0.1"}
    environment |= {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "keys")}
    monkeypatch.setattr(os, "environ", environment | {"PACKTRAIN_CACHE": str(tmp_path / "cache")})
    monkeypatch.setattr(locations, "RETRY_SECONDS", (0, 0, 0))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def put(endpoint):
    Path(".env").write_text(
        f"AWS_ENDPOINT_URL={endpoint}\nAWS_ACCESS_KEY_ID={KEY}\nexport AWS_SECRET_ACCESS_KEY={SECRET}\n"
    )
    client = boto3.client("s3", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET)
    client.create_bucket(Bucket="bucket")
    return lambda key, rows, **more: client.put_object(Bucket="bucket", Key=key, Body=json.dumps(rows), **more)


def test_training_from_s3_equals_training_from_a_file_and_stores_no_secret(put, model_folder, chats_file, capsys):
    put("chats/1.json", tiny.chats(20)[:9])
    put("chats/2.json", tiny.chats(20)[9:])
    for data, folder in (("s3://bucket/chats", "remote"), (chats_file, "local")):
        assert main(f"sft --model {model_folder} --data {data} --output-dir {folder} --max-steps 3".split()) == 0
    assert repeatable_metrics_of(Path("remote")) == repeatable_metrics_of(Path("local"))
    assert main(["sft", "--output-dir", "remote", "--resume"]) == 0
    assert os.environ["AWS_SECRET_ACCESS_KEY"] == SECRET
    written = b"".join([*contents_of(Path("remote")).values(), *map(str.encode, capsys.readouterr())])
    assert not any(secret.encode() in written for secret in (KEY, SECRET))


def test_an_object_is_fetched_once_and_again_when_it_changes(put, caplog):
    caplog.set_level("INFO", "packtrain")
    for text in "ab":
        put("once/x.json", [{"text": text}])
        assert rows_of("s3://bucket/once/*.json") == rows_of("s3://bucket/once") == [{"text": text}]
    assert caplog.text.count("Fetching s3://bucket/once/x.json") == 2


def test_a_profile_gives_the_endpoint_and_the_keys(put, endpoint):
    put("profile.json", [{"text": "a"}])
    Path(".env").write_text("AWS_PROFILE=lab\n")
    Path("config").write_text(f"[profile lab]\nendpoint_url = {endpoint}\n")
    Path("keys").write_text(f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    assert rows_of("s3://bucket/profile.json") == [{"text": "a"}]


def test_without_keys_only_public_objects_are_read(put, endpoint):
    put("public.json", [{"text": "a"}], ACL="public-read")
    put("private.json", [{"text": "a"}])
    Path(".env").write_text(f"S3_ENDPOINT_URL={endpoint}\n")
    assert rows_of("s3://bucket/public.json") == [{"text": "a"}]
    with pytest.raises(UsageError, match=r"private\.json: .*Check the address, the connection and the credentials"):
        rows_of("s3://bucket/private.json")


def test_missing_objects_are_named(put):
    for url in ("s3://bucket/nothing", "s3://no-bucket/a.json", "s3://bucket/nothing/*.json"):
        with pytest.raises(UsageError, match="No such file or folder"):
            rows_of(url)


def test_shards_are_exported_to_s3_and_read_from_there(put, model_folder, chats_file):
    for target in ("s3://bucket/shards", "shards"):
        line = f"data --model {model_folder} --data {chats_file} --export {target}".split()
        assert (main(line), main(line)) == (0, 2)
    assert list(map(plain, prepare("s3://bucket/shards").store)) == list(map(plain, prepare("shards").store))


def test_a_folder_made_in_the_s3_console_is_empty(put, endpoint, model_folder, chats_file):
    client = boto3.client("s3", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET)
    client.put_object(Bucket="bucket", Key="made/")
    line = f"data --model {model_folder} --data {chats_file} --export s3://bucket/made/".split()
    assert (main(line), main(line)) == (0, 2)
    assert prepare("s3://bucket/made/").summary["tokens"] == prepare(chats_file).summary["tokens"]


@pytest.mark.parametrize(
    ("error", "tries"), [(ValueError("Invalid name"), 1), (PermissionError("Denied"), 1), (ConnectionResetError(), 4)]
)
def test_only_an_error_that_may_pass_is_tried_again(monkeypatch, error, tries):
    monkeypatch.setattr(MemoryFileSystem, "put_file", upload := Mock(side_effect=error))
    with pytest.raises(UsageError):
        locations.Location("memory://a", Path()).upload(Path("file"))
    assert upload.call_count == tries


def test_on_s3_botocore_alone_retries(monkeypatch, tmp_path):
    monkeypatch.setattr("botocore.retryhandler.delay_exponential", lambda **_: 0)
    with serving(monkeypatch, tmp_path) as server:
        server.put("a.json", json.dumps([{"text": "a"}]))
        failures = [True] * (2 * S3_ATTEMPTS - 1)  # all of the first read's attempts, then all but one
        server.fails = lambda method, key: method == "GET" and bool(failures) and failures.pop()
        with pytest.raises(UsageError, match="The server broke"):
            rows_of(f"{server.url}/a.json")
        assert len(failures) == S3_ATTEMPTS - 1
        assert rows_of(f"{server.url}/a.json") == [{"text": "a"}]


@pytest.mark.parametrize(
    ("writer", "flags"),
    [
        ("s3fs.S3FileSystem.get_file", "--data s3://bucket/full.json"),
        ("packtrain.data.readers.locations.sync", "--data s3://bucket/full.json"),
        ("packtrain.data.export.write_shards", "--data chats.jsonl --export s3://bucket/no-room"),
    ],
)
def test_a_full_cache_disk_is_named(put, model_folder, chats_file, monkeypatch, capsys, writer, flags):
    put("full.json", [{"text": "a"}])
    monkeypatch.setattr(writer, lambda *_, **__: full_disk())
    assert main(f"data --model {model_folder} --cache-dir small {flags}".split()) == 2
    assert "the disk of the cache in small is full. Free some space, or set --cache-dir." in capsys.readouterr().err


@pytest.fixture
def web(tmp_path):
    """Serves the scratch folder. `failures` says what goes wrong with the next downloads."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            server.asked.append(self.path)
            if server.statuses:
                return self.send_error(server.statuses.pop())
            if self.path.startswith("/moved/"):
                self.send_response(302)
                self.send_header("Location", server.moved_to)
                return self.end_headers()
            if self.path.endswith(".mds"):  # as S3 answers for a missing key, without the right to list
                return self.send_error(403)
            self.path = self.path.replace("download?id=", "").removeprefix(f"http://{server.address}")
            return super().send_head()

        def do_GET(self):
            if (failure := server.failures.pop() if server.failures else None) == "busy":
                self.send_error(503)
            elif file := self.send_head():
                with file, suppress(ConnectionError):
                    for _ in range({"slow": 8, "silent": 1}.get(failure, 0)):
                        self.wfile.write(file.read(1))
                        time.sleep(0.1 if failure == "slow" else 1)
                    self.wfile.write(file.read(10 if failure == "cut" else -1))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.statuses, server.failures, server.address = [], [], f"127.0.0.1:{server.server_port}"
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_failed_download_is_tried_again_and_never_kept_in_part(web, chats_file):
    web.failures = ["cut"] * 4
    with pytest.raises(UsageError, match="Check the address"):
        rows_of(f"http://{web.address}/chats.jsonl")
    web.failures = ["busy", "cut"]
    assert rows_of(f"http://{web.address}/chats.jsonl") == tiny.chats(20)


def test_a_busy_server_is_asked_again_and_a_refusal_is_not_called_a_missing_file(web, chats_file):
    web.statuses = [503] * 4
    assert len(rows_of(f"http://{web.address}/chats.jsonl")) == 20
    web.statuses = [403] * 2
    with pytest.raises(UsageError, match="HTTP status 403"):
        rows_of(f"http://{web.address}/chats.jsonl")


def test_a_download_may_take_any_time_while_bytes_arrive(web, chats_file, monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.5))  # for its five minutes
    web.failures = ["slow"] * 4
    assert rows_of(f"http://{web.address}/chats.jsonl") == tiny.chats(20)


def test_a_server_that_falls_silent_is_given_up_on(web, chats_file, monkeypatch):
    monkeypatch.setattr(locations, "SILENT_SECONDS", 0.3)
    web.failures = ["silent"] * 4
    with pytest.raises(UsageError, match="the server did not answer in time"):
        rows_of(f"http://{web.address}/chats.jsonl")


def test_a_signed_url_is_sent_to_the_letter_also_after_a_redirect(web, chats_file):
    web.moved_to = "/chats.jsonl?name=UTF-8%27%27a&signature=a%2Fb%7E"
    for path in (web.moved_to, "/moved/chats.jsonl"):
        assert len(rows_of(f"http://{web.address}{path}")) == 20
    assert set(web.asked) == {web.moved_to, "/moved/chats.jsonl"}


def test_a_sheet_is_chosen_at_a_url_also_before_its_query(web):
    book = openpyxl.Workbook()
    for title in ("Week 1", "Week 2"):
        sheet = book.create_sheet(title)
        sheet.append(["text"])
        sheet.append([title])
    book.save("book.xlsx")
    url = f"http://{web.address}/book.xlsx"
    with pytest.raises(UsageError, match=r"as in '.*/book\.xlsx:Week 1\?\*\*\*'"):
        rows_of(f"{url}?at=12:30")
    assert rows_of(f"{url}:Week 2") == rows_of(f"{url}:Week 2?at=12:30") == [{"text": "Week 2"}]


def test_a_remote_evaluation_file_is_left_out_of_training(put, web, chats_file):
    put("leak/a.json", [{"text": "a"}])
    put("leak/b.json", [{"text": "b"}])
    Path("copy.json").write_text(json.dumps([{"text": "b"}]))
    for held in ("s3://bucket/leak/b.json", "s3a://bucket/leak/b*", f"http://{web.address}/copy.json"):
        (source,), _ = open_sources(options_of("s3://bucket/leak"), held)
        assert [row.fields for row, _ in source.rows()] == [{"text": "a"}]
    with pytest.raises(UsageError, match="nothing is left to train on"):
        open_sources(options_of(f"http://{web.address}/chats.jsonl?key=1"), f"http://{web.address}/chats.jsonl?key=2")


def test_a_url_that_is_not_yet_quoted_is_read(web, chats_file):
    chats_file.rename("100% Zoë.jsonl")
    assert len(rows_of(f"http://{web.address}/100% Zoë.jsonl")) == 20


def test_the_proxy_of_the_environment_is_used(web, chats_file):
    os.environ |= {"http_proxy": f"http://{web.address}", "no_proxy": ""}
    assert len(rows_of(url := f"http://{web.address}/chats.jsonl")) == 20
    assert set(web.asked) == {url}  # only a proxy is told the whole address


def test_compressed_shards_are_read_where_a_missing_file_is_forbidden(web):
    mds.write_shards(Path(), {"input_ids": "uint32"}, [{"input_ids": np.array([5, 6])}])
    size = Path("shard.00000.mds.gz").write_bytes(gzip.compress(Path("shard.00000.mds").read_bytes()))
    index = json.loads(Path("index.json").read_text())
    index["shards"][0] |= {"compression": "gz", "zip_data": {"basename": "shard.00000.mds.gz", "bytes": size}}
    Path("index.json").write_text(json.dumps(index))
    assert [row["input_ids"].tolist() for row in rows_of(f"http://{web.address}/index.json")] == [[5, 6]]


def test_urls_that_differ_only_in_their_query_are_different_files(web):
    for text in "ab":
        os.utime(tiny.write_jsonl(Path(text), [{"text": text}]), (0, 0))
        assert rows_of(f"http://{web.address}/download?id={text}") == [{"text": text}]


@pytest.mark.parametrize("query", ["signature=hunter3", "hunter3", "a=x'y; b&sig=hunter3"])
def test_the_secrets_in_a_url_reach_no_message_and_no_file(web, model_folder, chats_file, capsys, monkeypatch, query):
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    url, web.failures = f"http://me:hunter2@{web.address}/chats.jsonl?{query}", ["busy"]
    assert main(["sft", "--model", str(model_folder), "--data", url, "--output-dir", "run", "--max-steps", "1"]) == 0
    assert main(["sft", "--output-dir", "run", "--resume"]) == 2
    assert main(["sft", "--output-dir", "run", "--resume", "--data", url]) == 0
    assert main(["data", "--model", str(model_folder), "--data", url.replace("chats", "missing")]) == 2
    output = "".join(capsys.readouterr())
    assert "Give --data again" in output
    written = contents_of(Path("run")) | contents_of(Path("cache"))
    assert b"hunter" not in b"".join([output.encode(), *written.values(), *map(bytes, written)])
