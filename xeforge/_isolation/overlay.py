"""The copy-on-write view of the file system that the seccomp supervisor answers from."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Callable

from xeforge._isolation.linux import error

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MOST_LINKS = 40


class Overlay:
    """Keeps changes to forbidden paths under `root`, and hides the paths that were removed.

    Every path that it is given must come from `resolve`.
    """

    def __init__(self, root: str, allows: Callable[[str], bool]) -> None:
        self._root = root
        self._allows = allows
        self._removed: set[str] = set()
        self.is_empty = True

    def _is_removed(self, path: str) -> bool:
        while self._removed and path:
            if path in self._removed:
                return True
            path = path.rpartition("/")[0]
        return False

    def view(self, path: str) -> str:
        """The real location of what the process should see at a path."""
        if self.is_empty or self._allows(path):
            return path
        upper = self._root + path
        if self._is_removed(path):
            return upper
        # A folder that is in both is there only to hold a changed file.
        is_upper = os.path.lexists(upper) and not (os.path.isdir(path) and os.path.isdir(upper))
        return upper if is_upper else path

    def resolve(self, path: str, thread: int, *, follow: bool) -> str:
        """As `realpath` would in that thread. Without `follow`, a link in the last place stays."""
        done = ""
        left = path.rstrip("/").split("/")[::-1]
        links = 0
        while left:
            name = left.pop()
            if name in ("", ".", ".."):
                done = done.rpartition("/")[0] if name == ".." else done
                continue
            if done == "/proc" and name in ("self", "thread-self"):
                name = str(thread)
            here = f"{done}/{name}"
            target = self._link_target(here) if left or follow else ""
            if not target:
                done = here
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise error(errno.ELOOP)
            left += target.split("/")[::-1]
            done = "" if target.startswith("/") else done
        return done or "/"

    def _link_target(self, path: str) -> str:
        try:
            target = os.readlink(self.view(path))
        except OSError:
            return ""
        if not path.startswith("/proc/"):
            return target
        # A descriptor's link may lead to a pipe, or to a file that has no name any more.
        if not (target.startswith("/") and os.path.lexists(target)):
            return ""
        return target.removeprefix(self._root) or "/"

    def _destination(self, path: str) -> str:
        """Where a new file for a path is to be made."""
        if self._allows(path):
            return path
        if not stat.S_ISDIR(os.stat(self.view(os.path.dirname(path))).st_mode):
            raise error(errno.ENOTDIR)
        upper = self._root + path
        if os.path.realpath(os.path.dirname(upper)) != os.path.dirname(upper):
            raise error(errno.EACCES)  # It would lead out of the scratch folder.
        os.makedirs(os.path.dirname(upper), exist_ok=True)
        self.is_empty = False
        return upper

    def new(self, path: str) -> str:
        """Where to make something at a path that must not exist yet."""
        if os.path.lexists(self.view(path)):
            raise error(errno.EEXIST)
        return self._destination(path)

    def open(self, path: str, flags: int, mode: int) -> int:
        seen = self.view(path)
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            return os.open(self._root, flags, mode)
        if flags & os.O_CREAT and seen != path:
            self._destination(path)  # It makes the folders above, which may have been removed.
        if flags & WRITING and seen == path:
            seen = self._copy_up(path, flags)
        # A descriptor for a path alone cannot be handed over. Opening a FIFO must not wait.
        return os.open(seen, flags & ~os.O_PATH | os.O_NOFOLLOW | os.O_NONBLOCK, mode)

    def _copy_up(self, path: str, flags: int) -> str:
        if not os.path.lexists(path):
            if not flags & os.O_CREAT:
                raise error(errno.ENOENT)
            return self._destination(path)
        if flags & os.O_CREAT and flags & os.O_EXCL:
            raise error(errno.EEXIST)
        if not stat.S_ISREG(os.lstat(path).st_mode):
            raise error(errno.EISDIR if os.path.isdir(path) else errno.EACCES)
        upper = self._destination(path)
        os.close(os.open(upper, os.O_CREAT | os.O_EXCL, 0o600))
        if not flags & os.O_TRUNC:
            shutil.copyfile(path, upper)
        shutil.copymode(path, upper)
        return upper

    def remove(self, path: str, *, folder: bool) -> None:
        seen = self.view(path)
        if stat.S_ISDIR(os.lstat(seen).st_mode) != folder:
            raise error(errno.ENOTDIR if folder else errno.EISDIR)
        if folder and any(os.path.lexists(self.view(f"{path}/{n}")) for n in os.listdir(seen)):
            raise error(errno.ENOTEMPTY)
        upper = self._destination(path)
        if os.path.lexists(upper):
            delete = shutil.rmtree if folder else os.unlink
            delete(upper)
        self._removed.add(path)

    def _is_real(self, path: str) -> bool:
        return self.view(path) == path and not self._allows(path)

    def rename(self, old: str, new: str) -> None:
        replaced = self.view(new)
        if not self._allows(new) and os.path.isdir(replaced) and not os.path.islink(replaced):
            if not os.path.isdir(self.view(old)):
                raise error(errno.EISDIR)
            self.remove(new, folder=True)
        if not self._is_real(old):
            os.rename(self.view(old), self._destination(new))
        elif stat.S_ISDIR(os.lstat(old).st_mode):
            raise error(errno.EXDEV)  # As overlayfs does. `mv` and `shutil.move` then copy it.
        else:
            os.rename(self._copied(old), self._destination(new))
        if old != new and not self._allows(old):
            self._removed.add(old)

    def _copied(self, path: str) -> str:
        if not os.path.islink(path):
            return self._copy_up(path, os.O_RDWR)
        os.symlink(os.readlink(path), upper := self._destination(path))
        return upper

    def link(self, old: str, new: str) -> None:
        """A link to a real file would be a way to write to it, so that is copied first."""
        source = self._copied(old) if self._is_real(old) else self.view(old)
        os.link(source, self.new(new), follow_symlinks=False)
