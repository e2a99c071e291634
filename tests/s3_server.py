"""A MinIO server on loopback, with one empty bucket."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from typing import NamedTuple

HOST, USER, PASSWORD, BUCKET = "127.0.0.1", "test-user", "test-password", "models"
START_TIMEOUT = 60


class S3Server(NamedTuple):
    bucket: str
    environment: dict[str, str]
    """The variables that keep an S3 client to this server and its credentials."""


def find_free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_until_ready(process, port):
    deadline = time.monotonic() + START_TIMEOUT
    while process.poll() is None and time.monotonic() < deadline:
        connection = HTTPConnection(HOST, port, timeout=5)
        with suppress(OSError):
            connection.request("GET", "/minio/health/cluster")
            if connection.getresponse().status == 200:
                return connection.close()
        connection.close()
        time.sleep(0.05)
    raise RuntimeError(f"minio didn't start on port {port}")


@contextmanager
def run_s3_server(directory):
    (directory / "data" / BUCKET).mkdir(parents=True)
    port = find_free_port()
    settings = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": str(directory)}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = ["minio", "server", "--quiet", "--address", f"{HOST}:{port}", directory / "data"]
    with (directory / "log").open("wb") as log:
        process = subprocess.Popen(command, env=settings | {"PATH": os.environ["PATH"]}, stdout=log, stderr=log)
    try:
        wait_until_ready(process, port)
        endpoint = f"http://{HOST}:{port}"
        yield S3Server(
            BUCKET,
            {
                "AWS_ENDPOINT_URL": endpoint,
                "AWS_ENDPOINT_URL_S3": endpoint,
                "AWS_ACCESS_KEY_ID": USER,
                "AWS_SECRET_ACCESS_KEY": PASSWORD,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                "NO_PROXY": HOST,
                "no_proxy": HOST,
            },
        )
    finally:
        process.kill()
        process.wait()
