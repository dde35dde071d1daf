"""An S3 server on loopback that can be made to fail."""

import logging
import os
import threading
import uuid
from contextlib import contextmanager

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

KEYS = {"AWS_ACCESS_KEY_ID": "AKIAEXAMPLEEXAMPLE00", "AWS_SECRET_ACCESS_KEY": "dummy/secret$for-the-tests-only"}


class Server:
    def __init__(self):
        self._moto, self.bucket = DomainDispatcherApplication(create_backend_app), f"bucket-{uuid.uuid4().hex}"
        self.url, self.puts = f"s3://{self.bucket}/runs/one", []
        self.fails = lambda method, key: False
        self.loses_the_answer = lambda method, key: False

    def __call__(self, request, respond):
        method, key = request["REQUEST_METHOD"], request["PATH_INFO"].removeprefix(f"/{self.bucket}/runs/one/")
        if self.loses_the_answer(method, key):
            list(self._moto(request, lambda *_: None))
        elif self.fails(method, key):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0) // 2)
        else:
            self.puts += [key] if method == "PUT" else []
            return self._moto(request, respond)
        respond("500 Internal Server Error", [("Content-Type", "application/xml")])
        return [b"<Error><Code>InternalError</Code><Message>The server broke</Message></Error>"]

    def keys(self):
        listed = self.client.list_objects_v2(Bucket=self.bucket).get("Contents", ())
        return [each["Key"].removeprefix("runs/one/") for each in listed]

    def folders(self):
        return sorted({key.partition("/")[0] for key in self.keys() if "/" in key})

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=f"runs/one/{key}")["Body"].read()

    def put(self, key, content):
        self.client.put_object(Bucket=self.bucket, Key=f"runs/one/{key}", Body=content)

    def download(self, folder):
        for key in self.keys():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.get(key))
        return folder


@contextmanager
def serving(monkeypatch, folder):
    """No setting of this machine's can send a request anywhere else, in this process or in those that it starts."""
    listener = make_server("127.0.0.1", 0, server := Server(), threaded=True)
    monkeypatch.setattr(logging.getLogger("werkzeug"), "disabled", True)
    for name in [name for name in os.environ if name.startswith(("AWS_", "S3_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    variables = KEYS | {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1", "no_proxy": "127.0.0.1"}
    variables |= {"AWS_CONFIG_FILE": str(folder / "config"), "AWS_SHARED_CREDENTIALS_FILE": str(folder / "keys")}
    variables |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.server_port}"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(folder)  # away from any .env
    threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
    try:
        server.client = boto3.Session().client("s3", endpoint_url=variables["AWS_ENDPOINT_URL"])
        server.client.create_bucket(Bucket=server.bucket)
        yield server
    finally:
        listener.shutdown()
