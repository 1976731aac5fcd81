"""`python -m tests.cluster.caching_fs SERVER MOUNT`: one node's view of a folder, cached as nfs(5) describes.

For a minute it remembers each name's attributes, or that there was no such name. Opening a file that it knows of
refreshes that file, and listing a folder refreshes the names in it. Locks hold only within the node, as with `nolock`.
"""

import errno
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import mfusepy

REMEMBER_SECONDS = 60
_FIELDS = ("mode", "ino", "nlink", "uid", "gid", "size", "atime_ns", "mtime_ns", "ctime_ns")


class CachingView(mfusepy.Operations):
    use_ns = True

    def __init__(self, server):
        self.server = server
        self.folders = {}  # folder -> name -> (when, status or None)

    def names_beside(self, path):
        folder, _, name = path.rpartition("/")
        return self.folders.setdefault(folder or "/", {}), name

    def forget(self, path):
        """Returns where `path` is on the server."""
        known, name = self.names_beside(path)
        known.pop(name, None)
        return self.server + path

    def getattr(self, path, fh=None):
        if fh:
            status = os.fstat(fh)
        else:
            known, name = self.names_beside(path)
            if name not in known or time.monotonic() - known[name][0] > REMEMBER_SECONDS:
                known[name] = time.monotonic(), None
                with suppress(FileNotFoundError):
                    known[name] = time.monotonic(), os.lstat(self.server + path)
            if (status := known[name][1]) is None:
                raise mfusepy.FuseOSError(errno.ENOENT)
        return {f"st_{field.removesuffix('_ns')}": getattr(status, f"st_{field}") for field in _FIELDS}

    def readdir(self, path, fh):
        self.folders.pop(path, None)
        with os.scandir(self.server + path) as entries:  # glibc skips an entry that has no inode number
            return [(entry.name, {"st_ino": entry.inode()}, 0) for entry in entries]

    def open(self, path, flags):
        try:
            return os.open(self.forget(path), flags)
        except FileNotFoundError as error:  # another node removed it, and this makes the kernel look it up again
            raise mfusepy.FuseOSError(errno.ESTALE) from error

    def create(self, path, mode, flags):
        return os.open(self.forget(path), flags, mode)

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        self.forget(path)
        return os.pwrite(fh, data, offset)

    def release(self, path, fh):
        os.close(fh)

    def truncate(self, path, length, fh=None):
        os.truncate(self.forget(path), length)

    def utimens(self, path, times=None):
        os.utime(self.forget(path))

    def chmod(self, path, mode):
        Path(self.forget(path)).chmod(mode)

    def mkdir(self, path, mode):
        self.folders.pop(path, None)
        Path(self.forget(path)).mkdir(mode)

    def rmdir(self, path):
        Path(self.forget(path)).rmdir()

    def unlink(self, path):
        Path(self.forget(path)).unlink()

    def link(self, target, source):
        os.link(self.forget(source), self.forget(target))

    def rename(self, old, new):
        Path(self.forget(old)).rename(self.forget(new))
        for folder in [each for each in self.folders if f"{each}/".startswith((f"{old}/", f"{new}/"))]:
            del self.folders[folder]

    def statfs(self, path):
        status = os.statvfs(self.server)
        return {key: getattr(status, key) for key in ("f_bsize", "f_frsize", "f_blocks", "f_bfree", "f_bavail")}


if __name__ == "__main__":
    # The kernel may remember the names that exist. All else it must ask for, so that the caching is done here.
    timeouts = {"entry_timeout": REMEMBER_SECONDS, "attr_timeout": 0, "negative_timeout": 0}
    mfusepy.FUSE(CachingView(sys.argv[1]), sys.argv[2], foreground=True, nothreads=True, use_ino=True, **timeouts)
