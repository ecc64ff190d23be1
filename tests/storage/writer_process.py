"""A run in another process, which a test can pause or kill.

python -m tests.storage.writer_process {wait,exit-during-upload} OUTPUT
"""

import os
import sys

from mobility.storage import lease
from mobility.storage.atomic_outputs import publish_directory
from mobility.storage.locations import Location


def wait_before_publishing(output_path):
    """Prints a line once the output is staged, and publishes it after reading a line."""
    lease.HEARTBEAT_INTERVAL_S = 0.02
    with publish_directory(output_path) as staging_directory:
        (staging_directory / "rows").write_text("first run")
        print(flush=True)
        input()


def exit_during_upload(output_path):
    """Exits with code 9 after the first part of a multipart upload."""

    def upload_partially(source, target):
        stream = target.filesystem.open_output_stream(target.path)
        stream.write(source.read_bytes()[:-1])
        stream.flush()
        os._exit(9)

    Location.copy_to = upload_partially
    with publish_directory(output_path) as staging_directory:
        (staging_directory / "part-00000.parquet").write_bytes(os.urandom(12 << 20))


if __name__ == "__main__":
    {"wait": wait_before_publishing, "exit-during-upload": exit_during_upload}[sys.argv[1]](sys.argv[2])
