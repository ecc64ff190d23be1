"""Carries the POSIX permissions of an existing output over to its replacement, and to its staged data."""

import os
import stat
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Linux stores a POSIX access control list in this extended attribute.
_ACL_ATTRIBUTE = "system.posix_acl_access"


class Permissions(NamedTuple):
    # st_mode, including the file type.
    mode: int
    user_id: int
    group_id: int
    acl: bytes | None

    @property
    def is_world_readable(self) -> bool:
        return self._allows_reading(stat.S_IROTH, stat.S_IXOTH) and self.is_group_readable

    @property
    def is_group_readable(self) -> bool:
        # With an ACL, the mode's group bits are the ACL's mask and do not describe the owning group.
        return self._allows_reading(stat.S_IRGRP, stat.S_IXGRP) and self.acl is None

    def _allows_reading(self, read_bit: int, search_bit: int) -> bool:
        """Reading a file below a directory requires the directory's search bit, and not its read bit."""
        return bool(self.mode & (search_bit if stat.S_ISDIR(self.mode) else read_bit))


def read_permissions(path: Path) -> Permissions:
    status, acl = path.stat(), None
    if sys.platform == "linux":
        with suppress(OSError):
            acl = os.getxattr(path, _ACL_ATTRIBUTE)
    return Permissions(status.st_mode, status.st_uid, status.st_gid, acl)


def select_most_restrictive(candidates: Iterable[Permissions]) -> Permissions | None:
    return min(
        candidates,
        key=lambda candidate: (candidate.is_world_readable, candidate.is_group_readable, candidate.mode & 0o077),
        default=None,
    )


def apply_permissions(path: Path, permissions: Permissions) -> None:
    """Sets the mode and the ACL, and the group and the owner if this process is allowed to."""
    # Some mounts reject chmod and give every file the same permissions.
    if read_permissions(path) == permissions:
        return
    mode, acl = stat.S_IMODE(permissions.mode), permissions.acl
    with suppress(OSError):
        os.chown(path, -1, permissions.group_id)
    if path.stat().st_gid != permissions.group_id:
        # The group bits now apply to other users, so grant only what both the group and the others had.
        shared_bits = mode & (mode >> 3) & 0o007
        mode, acl = mode & 0o700 | shared_bits << 3 | shared_bits, None
    if sys.platform == "linux":
        if acl is not None:
            os.setxattr(path, _ACL_ATTRIBUTE, acl)
        elif read_permissions(path).acl is not None:
            os.removexattr(path, _ACL_ATTRIBUTE)
    path.chmod(mode)
    with suppress(OSError):
        os.chown(path, permissions.user_id, -1)


def restrict_directory(directory: Path, output_permissions: Collection[Permissions]) -> None:
    """Denies access to `directory` to every user who cannot read all of an output's files and directories."""
    if all(permissions.is_world_readable for permissions in output_permissions):
        return
    current = read_permissions(directory)
    # Members of the output's group keep their access, so that any of them can resume a failed run.
    keeps_group = current.acl is None and all(
        permissions.is_group_readable and permissions.group_id == current.group_id for permissions in output_permissions
    )
    denied_bits = stat.S_IRWXO if keeps_group else stat.S_IRWXO | stat.S_IRWXG
    if current.mode & denied_bits:
        directory.chmod(stat.S_IMODE(current.mode) & ~denied_bits)
