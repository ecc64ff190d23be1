"""A lease that gives one run at a time the right to write an output, on a file system or an object store.

A run creates its lease file and then lists the directory. It fails if it finds another lease file, so two runs never
both proceed. The holder rewrites a separate heartbeat file periodically. Another run revokes the lease, by deleting the
lease file, once the heartbeat has not changed for `LEASE_TIMEOUT_S`. Each run measures that on its own clock.

A lease file is written once, so a delayed heartbeat cannot restore a revoked lease.
"""

import logging
import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import Event, Thread

from mobility.errors import OutputError
from mobility.storage.locations import Location

HEARTBEAT_INTERVAL_S = 2.0
LEASE_TIMEOUT_S = 30.0
_POLLS_PER_HEARTBEAT = 8
_LEASE_SUFFIX, _HEARTBEAT_SUFFIX = ".lease", ".heartbeat"


@dataclass(frozen=True)
class Lease:
    """The lease of one run on the output `target`. Its files are in `directory`."""

    target: Location
    directory: Location
    token: str
    process_id: int
    hostname: str

    @property
    def lease_file(self) -> Location:
        return self.directory / f"{self.token}@{self.process_id}@{self.hostname}{_LEASE_SUFFIX}"

    @property
    def heartbeat_file(self) -> Location:
        return self.directory / f"{self.token}{_HEARTBEAT_SUFFIX}"

    @property
    def is_held(self) -> bool:
        return self.lease_file.is_file

    def check_held(self) -> None:
        """Raises OutputError if another run has revoked this lease."""
        if not self.is_held:
            raise OutputError(
                f"Lost the lease on {self.target}: another run revoked it after {LEASE_TIMEOUT_S:.0f} s without a "
                "heartbeat. This run's output was not published."
            )

    def send_heartbeat(self) -> None:
        self.heartbeat_file.write_bytes(secrets.token_bytes(8))

    def release(self) -> None:
        self.lease_file.delete()
        self.heartbeat_file.delete()


@contextmanager
def hold_lease(target: Location, directory: Location) -> Iterator[Lease]:
    """Acquires a lease and sends heartbeats until the block ends. Raises OutputError if another run holds one."""
    lease, stop_event = acquire_lease(target, directory), Event()
    heartbeat_thread = Thread(target=_send_heartbeats, args=(lease, stop_event), daemon=True)
    heartbeat_thread.start()
    try:
        yield lease
    finally:
        stop_event.set()
        heartbeat_thread.join()
        # A lease that cannot be deleted expires. The error must not mask the outcome of the block.
        with suppress(OSError):
            lease.release()


def acquire_lease(target: Location, directory: Location) -> Lease:
    """Revokes expired leases and creates a new one. Raises OutputError if another run holds a lease."""
    for other_lease in _list_leases(target, directory):
        _wait_for_expiry(other_lease)
        other_lease.release()
    # A run that was killed after losing its lease can leave a heartbeat file without a lease file.
    leftover_files = directory.list_children()
    lease = Lease(target, directory, secrets.token_hex(8), os.getpid(), socket.gethostname())
    try:
        lease.lease_file.write_bytes(b"")
        for other_lease in _list_leases(target, directory):
            if other_lease.token != lease.token:
                raise _create_conflict_error(other_lease)
        for file in leftover_files:
            if file.name.endswith(_HEARTBEAT_SUFFIX):
                file.delete()
    except BaseException:
        with suppress(OSError):
            lease.release()
        raise
    return lease


def _list_leases(target: Location, directory: Location) -> list[Lease]:
    leases = []
    for file in directory.list_children():
        if file.name.endswith(_LEASE_SUFFIX):
            token, process_id, hostname = file.name.removesuffix(_LEASE_SUFFIX).split("@", 2)
            leases.append(Lease(target, directory, token, int(process_id), hostname))
    return leases


def _send_heartbeats(lease: Lease, stop_event: Event) -> None:
    while not stop_event.wait(HEARTBEAT_INTERVAL_S):
        # If a full disk or a lost connection persists, the run's own writes report it.
        with suppress(OSError):
            lease.send_heartbeat()


def _wait_for_expiry(lease: Lease) -> None:
    """Returns once `lease` is released or expired. Raises OutputError if its holder sends a heartbeat."""
    initial_heartbeat = lease.heartbeat_file.read_bytes_if_exists()
    start_s, has_logged = time.monotonic(), False
    while lease.is_held and not _has_holder_exited(lease):
        # Measured before the read, so that a pause of this process cannot expire a live lease.
        elapsed_s = time.monotonic() - start_s
        if lease.heartbeat_file.read_bytes_if_exists() not in (initial_heartbeat, None):
            raise _create_conflict_error(lease)
        if elapsed_s >= LEASE_TIMEOUT_S:
            return
        if not has_logged and elapsed_s > 2 * HEARTBEAT_INTERVAL_S:
            logging.getLogger(__name__).info(
                f"Waiting up to {LEASE_TIMEOUT_S:.0f} s for an earlier run's lease to expire"
            )
            has_logged = True
        time.sleep(HEARTBEAT_INTERVAL_S / _POLLS_PER_HEARTBEAT)


def _has_holder_exited(lease: Lease) -> bool:
    """Whether the holder is a process on this host that no longer exists."""
    try:
        if lease.hostname == socket.gethostname():
            os.kill(lease.process_id, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _create_conflict_error(lease: Lease) -> OutputError:
    return OutputError(
        f"Another run (process {lease.process_id} on {lease.hostname}) is writing {lease.target}. "
        "Wait for it to finish, or choose another output path."
    )
