"""Finds out whether another user could change a file, by writing to it or replacing its path.

`directory` asks before it loads or stores machine code, and logs the reason that it gets back.
"""

import errno
import functools
import grp
import os
import pwd
import stat
from collections.abc import Iterator
from pathlib import Path

_MAX_LINKS = 40  # as many as Linux follows in one path
_OTHERS_MAY_ENTER = stat.S_IXGRP | stat.S_IXOTH


def exposure(path: Path, top: Path) -> str | None:
    """Says how another user could change `path`, which lies in the folder `top`, if one could.

    Everything on the way must belong to this user or to root, and be closed to others' writes.
    Only the folders above `top` may be sticky instead, as /tmp is: others can add entries to those,
    but cannot replace ours. Raises FileNotFoundError if the way is safe up to a missing part.
    """
    inside = {Path(os.path.realpath(x)) for x in (path, *path.parents) if x.is_relative_to(top)}
    for part, status in _walk(path):
        mode = status.st_mode
        if status.st_uid not in (os.geteuid(), 0):
            return f"{part} belongs to another user (uid {status.st_uid})"
        if stat.S_ISLNK(mode) or (mode & stat.S_ISVTX and part not in inside):
            continue
        if mode & stat.S_IWOTH:
            return f"every user may write to {part}"
        if mode & stat.S_IWGRP and (_has_acl(part) or not _is_private_group(status.st_gid)):
            # Umask 002 sets this bit everywhere, which is harmless behind a closed folder such as
            # a home. What lies in `top` must be safe wherever `top` is moved or mounted.
            fences = inside.intersection(part.parents) if part in inside else part.parents
            if all(folder.stat().st_mode & _OTHERS_MAY_ENTER for folder in fences):
                return f"a group of users may write to {part}"
    return None


def _walk(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yields each folder, symbolic link and file that the system passes to open `path`."""
    here, ahead, links = Path("/"), list(path.absolute().parts), 0
    while ahead:
        part = Path(os.path.normpath(here / ahead.pop(0)))  # `here` holds no link, so ".." is exact
        status = part.lstat()
        yield part, status
        if not stat.S_ISLNK(status.st_mode):
            here = part
        elif (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
        else:
            ahead[:0] = part.readlink().parts


def _has_acl(path: Path) -> bool:
    """With an access control list, the group's bits also stand for the users that it names."""
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False


@functools.cache
def _is_private_group(gid: int) -> bool:
    """Tells whether `gid` is the group of this user alone, as many systems give each user.

    Root's group never counts, because other accounts share it.
    """
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return gid == user.pw_gid != 0 and {group.gr_name, *group.gr_mem} == {user.pw_name}
