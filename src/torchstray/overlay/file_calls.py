"""Python's file functions, acting on the overlay. pathlib, shutil, glob, tempfile and `import` use these."""

import errno
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torchstray.compat.patching import Patch
from torchstray.overlay import disk
from torchstray.overlay.listing import ListedEntry, Listing
from torchstray.overlay.redirected import everywhere, redirected_to
from torchstray.overlay.searches import SearchLog
from torchstray.overlay.tree import Entry, Tree, error

Function = Callable[..., Any]

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CAPABILITIES = ("supports_dir_fd", "supports_fd", "supports_follow_symlinks", "supports_effective_ids")
_REASON = "The program must see its own writes, and the user's disk must not."


class FileCalls:
    """Each method takes the function that it replaces, and then that function's arguments."""

    def __init__(self, tree: Tree, searches: SearchLog) -> None:
        self._tree = tree
        self._searches = searches
        self._opened: dict[int, Entry] = {}

    def patches(self) -> Iterator[Patch]:
        methods: dict[Function, str] = {
            self.inspect: "stat access statvfs getxattr listxattr pathconf",
            self.inspect_link: "lstat readlink",
            self.change: "chmod chown utime truncate setxattr removexattr chflags",
            self.change_link: "lchmod lchown lchflags",
            self.create: "mkdir mkfifo mknod",
            self.unlink: "unlink remove",
            self.rename: "rename replace",
            self.getcwd: "getcwd getcwdb",
            self.change_open_file: "fchmod fchown",
        }
        table = {name: method for method, names in methods.items() for name in names.split()}
        table |= {name: getattr(self, name) for name in ("open", "listdir", "scandir", "rmdir", "symlink")}
        table |= {"link": self.link, "chdir": self.chdir}
        calls = {getattr(os, name): method for name, method in table.items() if hasattr(os, name)}
        calls |= {io.open: self.open_file, io.FileIO: self.open_file, shutil.copyfile: self.copyfile}
        new = {id(old): redirected_to(partial(_call, method, old), old) for old, method in calls.items()}
        yield from everywhere(new, _REASON)
        yield from _captured(new)
        for name in _CAPABILITIES:
            able = getattr(os, name)
            yield Patch(os, name, able | {new.get(id(each), each) for each in able}, "shutil asks these.")

    def _find(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Entry:
        if isinstance(path, int):
            return self._find(self._path_of(path))
        if not (text := os.fsdecode(path)):
            raise error(errno.ENOENT, path)
        if dir_fd is not None and not text.startswith("/"):
            text = f"{self._path_of(dir_fd)}/{text}"
        return self._tree.find(text, follow=follow)

    def _path_of(self, descriptor: int) -> str:
        opened = self._opened.get(descriptor)
        if opened and (found := disk.status(opened.stored)) and os.path.samestat(found, os.fstat(descriptor)):
            return opened.path or "/"
        return disk.path_of(descriptor)

    def inspect(self, call: Function, /, path: Any, *args: Any, dir_fd: Any = None, **options: Any) -> Any:
        if isinstance(path, int):
            return call(path, *args, **options)
        entry = self._find(path, dir_fd, follow=options.get("follow_symlinks", True))
        if not disk.status(entry.stored):
            self._searches.missed(entry)
        return call(entry.stored, *args, **options)

    def inspect_link(self, call: Function, /, path: Any, *, dir_fd: int | None = None) -> Any:
        entry = self._find(path, dir_fd, follow=False)
        if not disk.status(entry.stored):
            self._searches.missed(entry)
        result = call(entry.stored)
        return _like(path, self._tree.shown(result)) if isinstance(result, str) else result

    def change(self, call: Function, /, path: Any, *args: Any, dir_fd: Any = None, **options: Any) -> Any:
        if isinstance(path, int):
            return self.change_open_file(call, path, *args, **options)
        entry = self._find(path, dir_fd, follow=options.get("follow_symlinks", True))
        return call(self._tree.writable(entry), *args, **options)

    def change_link(self, call: Function, /, path: Any, *args: Any) -> Any:
        return call(self._tree.writable(self._find(path, follow=False)), *args)

    def change_open_file(self, call: Function, /, fd: int, *args: Any, **options: Any) -> Any:
        """The mode and the times of a real file can be changed through a descriptor that only reads."""
        if disk.can_write(fd) or not (path := self._path_of(fd)).startswith("/"):
            return call(fd, *args, **options)
        copy = disk.open_descriptor(self._tree.writable(self._find(path)), os.O_RDONLY)
        try:
            return call(copy, *args, **options)
        finally:
            os.close(copy)

    def open(
        self, call: Function, /, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        entry = self._find(path, dir_fd, follow=not (is_exclusive or flags & os.O_NOFOLLOW))
        stored, exists = entry.stored, disk.status(entry.stored) is not None
        if not (exists or flags & os.O_CREAT):
            self._searches.missed(entry)
        elif exists and is_exclusive:
            raise error(errno.EEXIST, path)
        elif flags & _WRITING:
            stored = self._tree.writable(entry, keep=not flags & os.O_TRUNC)
        descriptor: int = call(stored, flags, mode)
        self._opened[descriptor] = entry._replace(stored=stored)
        return descriptor

    def open_file(self, call: Function, /, file: Any, *args: Any, **options: Any) -> Any:
        """With an opener, the file object keeps the name that the program gave."""
        if not isinstance(file, int) and options.get("opener") is None and len(args) < 7:
            options["opener"] = partial(self.open, disk.open_descriptor, mode=0o666)
        return call(file, *args, **options)

    def listdir(self, call: Function, /, path: Any = None) -> list[Any]:
        return [_like(path, name) for name in self._listed(self._find("." if path is None else path))]

    def _listed(self, folder: Entry) -> list[str]:
        if not disk.status(folder.stored):
            self._searches.missed(folder)
        names = self._tree.names(folder)
        self._searches.listed(folder, names)
        return names

    def scandir(self, call: Function, /, path: Any = None) -> Any:
        path = "." if path is None else path
        folder = self._find(path)
        names = self._listed(folder)
        if not self._tree.is_own(folder) and disk.is_same(path, folder.stored):
            return call(path)
        start = "" if isinstance(path, int) else os.fsdecode(path)
        return Listing(
            ListedEntry(_like(path, name), _like(path, os.path.join(start, name)), f"{folder.path}/{name}")
            for name in names
        )

    def create(self, call: Function, /, path: Any, *args: Any, dir_fd: Any = None, **options: Any) -> None:
        entry = self._find(path, dir_fd, follow=False)
        call(self._vacant(entry), *args, **options)
        self._searches.created(entry)

    def _vacant(self, entry: Entry) -> str:
        if disk.status(entry.stored):
            raise error(errno.EEXIST, entry.path)
        return self._tree.place(entry)

    def symlink(
        self, call: Function, /, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: Any = None
    ) -> None:
        call(src, self._vacant(self._find(dst, dir_fd, follow=False)))

    def link(
        self,
        call: Function,
        /,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: Any = None,
        dst_dir_fd: Any = None,
        **_: Any,
    ) -> None:
        source = self._tree.writable(self._find(src, src_dir_fd))
        call(source, self._vacant(self._find(dst, dst_dir_fd, follow=False)))

    def unlink(self, call: Function, /, path: Any, *, dir_fd: int | None = None) -> None:
        call(self._tree.removable(self._find(path, dir_fd, follow=False)))

    def rmdir(self, call: Function, /, path: Any, *, dir_fd: int | None = None) -> None:
        entry = self._find(path, dir_fd, follow=False)
        if disk.is_folder(entry.stored):
            if self._tree.names(entry):
                raise error(errno.ENOTEMPTY, path)
            self._tree.exposed(entry)
        call(self._tree.removable(entry))

    def rename(
        self, call: Function, /, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None
    ) -> None:
        tree = self._tree
        source, target = self._find(src, src_dir_fd, follow=False), self._find(dst, dst_dir_fd, follow=False)
        if tree.is_real(target) and not tree.is_real(source):
            if disk.is_folder(source.stored):  # It may hold placeholders. `shutil.move` copies it instead.
                raise error(errno.EXDEV, src)
            tree.writable(source)
        call(tree.removable(source), tree.exposed(target))

    def copyfile(self, call: Function, /, src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
        source, target = self._find(src, follow=follow_symlinks), self._find(dst)
        if not disk.has_holes(source.stored) or source.path == target.path:
            return call(src, dst, follow_symlinks=follow_symlinks)
        disk.copy_content(source.stored, self._tree.writable(target, keep=False))
        return dst

    def chdir(self, call: Function, /, path: Any) -> None:
        call(working_folder(self._tree, self._find(path)))

    def getcwd(self, call: Function, /) -> Any:
        return _like(folder := call(), self._tree.shown(os.fsdecode(folder)))


def working_folder(tree: Tree, folder: Entry) -> str:
    """The real folder if there is one, so that native code goes on finding real files by relative paths."""
    if not disk.is_folder(folder.stored):
        return folder.stored
    return f"{folder.path}/" if disk.is_folder(folder.path or "/") else tree.complete_below(folder)


def _call(method: Function, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """An error names the paths that the program gave, and not where they are stored."""
    try:
        return method(original, *args, **kwargs)
    except OSError as failure:
        given = [*args, *(kwargs[name] for name in ("path", "file", "src", "dst") if name in kwargs)]
        paths = [os.fspath(each) for each in given if isinstance(each, str | bytes | os.PathLike)]
        if paths and failure.filename not in (None, *paths):
            failure.filename = paths[0]
        if len(paths) > 1 and failure.filename2 is not None:
            failure.filename2 = paths[1]
        raise failure.with_traceback(None) from None


def _like(example: Any, path: str) -> Any:
    """Python answers in bytes when it is asked in bytes."""
    is_bytes = isinstance(example, bytes | os.PathLike) and isinstance(os.fspath(example), bytes)
    return os.fsencode(path) if is_bytes else path


def _captured(replacements: dict[int, Any]) -> Iterator[Patch]:
    """Where the standard library, if it was imported first, keeps a function in a class or as a default."""
    closer = getattr(sys.modules.get("tempfile"), "_TemporaryFileCloser", None)
    for name in ("close", "cleanup") if closer else ():
        if (method := vars(closer).get(name)) and method.__defaults__:
            defaults = tuple(replacements.get(id(each), each) for each in method.__defaults__)
            copy = type(method)(method.__code__, method.__globals__, name, defaults, method.__closure__)
            yield Patch(closer, name, copy, _REASON)
    if globber := getattr(sys.modules.get("glob"), "_StringGlobber", None):
        for name, value in list(vars(globber).items()):
            if replacement := replacements.get(id(getattr(value, "__func__", None))):
                yield Patch(globber, name, replacement, _REASON)
