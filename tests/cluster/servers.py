"""An S3 server on loopback that can be stopped and started: SeaweedFS where it is installed, else moto."""

import json
import logging
import shutil
import signal
import socket
import subprocess
import time

import boto3
import psutil
from botocore.config import Config

KEY, SECRET = "AKIARAYSFTTESTKEY", "hush/hush+0123456789"
BUCKET = "bucket"


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


def until(condition, what, seconds=240, pause=0.05):
    """Wait for a true value, and give it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value


def living(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    return [process for process in processes if lives(process)]


def family(pid):
    try:
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return []


def kill(processes, number=signal.SIGKILL):
    for process in living(processes):
        try:
            process.send_signal(number)
        except psutil.NoSuchProcess:
            continue


class S3:
    def __init__(self, folder):
        self.folder, self.weed = folder, shutil.which("weed")
        self.port, *self._ports = free_ports(8)
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        self._back = self._front = None
        self._client = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name="us-east-1",
            config=Config(retries={"total_max_attempts": 1}),
        )

    def url(self, path, secret=SECRET, bucket=BUCKET):
        """A location that carries its credentials and endpoint."""
        return f"s3://{KEY}:{secret}@{bucket}/{path}?endpoint_override=127.0.0.1:{self.port}&scheme=http"

    def put_uncompressed(self, path, data):
        """Store a file that is read in ranges. SeaweedFS would compress text, and unpack all of it for each range."""
        self._client.put_object(Bucket=BUCKET, Key=path, Body=data, ContentType="application/gzip")

    def _run_weed(self, *arguments):
        with open(self.folder / "weed.log", "ab") as log:
            return subprocess.Popen([self.weed, *arguments], cwd=self.folder, stdout=log, stderr=log)

    def start(self):
        if self.weed:
            names = [f"{part}.port{kind}" for part in ("filer", "master", "volume") for kind in ("", ".grpc")]
            ports = [f"-{name}={port}" for name, port in zip(names, self._ports, strict=False)]
            self._back = self._back or self._run_weed(
                *["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-filer", "-master.telemetry=false"],
                *["-master.peers=none", "-master.volumeSizeLimitMB=200", "-volume.max=40", "-volume.minFreeSpace=1MiB"],
                *["-filer.localSocket=filer.sock", *ports],
            )
            credentials = [{"accessKey": KEY, "secretKey": SECRET}]
            identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
            (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
            self._front = self._run_weed(
                *["s3", "-ip.bind=127.0.0.1", f"-port={self.port}", f"-port.grpc={self._ports[6]}", "-port.iceberg=0"],
                *[f"-filer=127.0.0.1:{self._ports[0]}.{self._ports[1]}", "-config=s3.json", "-localSocket=s3.sock"],
            )
        else:
            from moto.server import ThreadedMotoServer

            logging.getLogger("werkzeug").setLevel(logging.ERROR)
            self._front = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
            self._front.start()
        until(self._takes_a_file, "the S3 server to start", pause=0.2)

    def _takes_a_file(self):
        try:
            if not self._client.list_buckets()["Buckets"]:
                self._client.create_bucket(Bucket=BUCKET)
            return self._client.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 10_000)
        except Exception:
            return False

    def stop(self):
        """End the server that speaks S3. What it stored is there again after `start`."""
        if self._front and self.weed:
            self._front.kill()
            self._front.wait()
        elif self._front:
            self._front.stop()
            self._front._server.server_close()
        self._front = None

    def close(self):
        self.stop()
        if self._back:
            self._back.kill()
            self._back.wait()
