"""Who may read a file, and giving a new file the readers of the one that it replaces."""

import contextlib
import dataclasses
import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
_ACL = "system.posix_acl_access"


@dataclasses.dataclass(frozen=True)
class Access:
    """A file's permissions. With an `acl`, the group's bits of `mode` only limit its entries."""

    mode: int
    owner: int
    group: int
    acl: bytes | None

    def give(self, path: Path) -> None:
        """Gives `path` these permissions, in an order that never lets any other reader in."""
        mode, acl, now = self.mode, self.acl, os.stat(path)
        if stat.S_ISDIR(now.st_mode):
            mode |= PRIVATE_FOLDER  # The next save must be able to delete it.
        if sys.platform != "win32" and (now.st_uid, now.st_gid) != (self.owner, self.group):
            for ids in (-1, self.group), (self.owner, -1):
                with contextlib.suppress(OSError):  # Only a member may, and only root.
                    os.chown(path, *ids)
            if os.stat(path).st_gid != self.group:
                # Anyone may have been in the old group or outside it, and gets what both had.
                common = 0 if acl else mode & mode >> 3 & 0o7
                mode, acl = mode & stat.S_IRWXU | common << 3 | common, None
        if sys.platform == "linux" and acl != _acl_of(path):  # It may have its folder's default.
            os.setxattr(path, _ACL, acl) if acl else os.removexattr(path, _ACL)
        if stat.S_IMODE(os.stat(path).st_mode) != mode:  # Some file systems refuse any chmod.
            os.chmod(path, mode)


def access_of(paths: Iterable[Path]) -> Access | None:
    """The permissions that some files have in common, or None if none of them exists."""
    found = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            own = os.stat(path)
            found.append(Access(stat.S_IMODE(own.st_mode), own.st_uid, own.st_gid, _acl_of(path)))
    if not found:
        return None
    first, mode = found[0], found[0].mode
    for other in found:
        mode &= other.mode
    if any((other.group, other.acl) != (first.group, first.acl) for other in found):
        return Access(mode & stat.S_IRWXU, first.owner, first.group, None)
    return dataclasses.replace(first, mode=mode)


def _acl_of(path: Path) -> bytes | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # It has none, or its file system has none.
            return os.getxattr(path, _ACL)
    return None
