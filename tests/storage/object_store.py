"""A real S3-compatible server on loopback."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory

import pytest
from pyarrow import fs

from mobility.runtime.session import override_environment
from mobility.serving.server import iter_free_ports

STARTUP_TIMEOUT_S = 120


@contextmanager
def run_seaweedfs():
    """Runs SeaweedFS, points the AWS environment variables at it, and yields the URI of a new bucket."""
    weed = shutil.which("weed", path=os.pathsep.join([f"{sys.prefix}/seaweedfs/bin", os.environ["PATH"]]))
    if weed is None:
        pytest.skip("no `weed`: install SeaweedFS, or micromamba for `make test` to fetch it")
    port_names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(port_names, iter_free_ports(), strict=False))
    aws_variables = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
    }
    with TemporaryDirectory() as data_directory, override_environment(aws_variables):
        options = {
            **ports,
            "dir": data_directory,
            "ip": "127.0.0.1",
            "s3.port.iceberg": 0,
            "s3.localSocket": f"{data_directory}/s3.sock",
            "filer.localSocket": f"{data_directory}/filer.sock",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 50,
        }
        command = [
            weed,
            f"-logdir={data_directory}",
            "server",
            "-s3",
            *(f"-{key}={value}" for key, value in options.items()),
        ]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                _create_bucket(server)
                yield "s3://city"
            finally:
                server.kill()


def _create_bucket(server):
    deadline = time.monotonic() + STARTUP_TIMEOUT_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            filesystem, bucket_name = fs.FileSystem.from_uri("s3://city?allow_bucket_creation=true")
            filesystem.create_dir(bucket_name)
            with filesystem.open_output_stream(f"{bucket_name}/ready") as stream:
                stream.write(b"ready")
            return
        time.sleep(0.2)
    raise RuntimeError("SeaweedFS did not start")
