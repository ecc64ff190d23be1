import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from mobility.network.io import write_network
from mobility.storage.atomic_outputs import publish_directory
from tests.cluster.nodes import UNSHARE_MOUNTS_COMMAND, Cluster


@pytest.fixture(scope="package")
def head_only_directory(tmp_path_factory):
    """A directory that only the head node can see."""
    if not shutil.which("unshare") or subprocess.run([*UNSHARE_MOUNTS_COMMAND, "true"]).returncode:
        pytest.skip("`unshare` cannot create a mount namespace here")
    return tmp_path_factory.mktemp("head_only")


@pytest.fixture(scope="package")
def job_cluster(head_only_directory, bucket):
    # Ray's sockets need a short path.
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        cluster = Cluster(Path(directory), head_only_directory)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture(scope="package")
def network_uri(bucket, city):
    with publish_directory(f"{bucket}/jobs/network") as staging_directory:
        write_network(city, staging_directory)
    return f"{bucket}/jobs/network"
