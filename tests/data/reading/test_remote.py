"""S3 and HTTP, from servers on loopback."""

import json
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer

from packtrain import UsageError
from packtrain.cli.main import main
from packtrain.data.reading import locations
from tests.support import tiny
from tests.support.data import plain, prepare, rows_of
from tests.support.runs import contents_of, repeatable_metrics_of

KEY, SECRET = "AKIAEXAMPLEEXAMPLE00", "dummy/secret$for-the-tests-only"


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """No setting of this machine's can send a request anywhere else."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "S3_"))}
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


@pytest.fixture
def web(tmp_path):
    """Serves the scratch folder. `failures` says what goes wrong with the next downloads."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            if server.statuses:
                return self.send_error(server.statuses.pop())
            self.path = self.path.replace("download?id=", "")
            return super().send_head()

        def do_GET(self):
            if (failure := server.failures.pop() if server.failures else None) == "busy":
                self.send_error(503)
            elif file := self.send_head():
                with file:
                    self.wfile.write(file.read(10 if failure == "cut" else -1))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.statuses, server.failures, server.address = [], [], f"127.0.0.1:{server.server_port}"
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
