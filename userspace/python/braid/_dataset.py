"""Files and byte ranges for data loaders, fetched once per host. The logic is in the crate `braid-stage`."""

from __future__ import annotations

import operator
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias, TypedDict

if TYPE_CHECKING:
    from braid import _native

_Path: TypeAlias = "str | os.PathLike[str]"


class CacheStats(TypedDict):
    """Totals of a cache directory, over every process that has used it."""

    cached_bytes: int
    fetched_bytes: int


class ServerStats(TypedDict):
    """Totals since the server started."""

    requests: int
    bytes_sent: int


class Dataset:
    """The files that a `DatasetServer` or `braid stage --serve` has at `address`, which is `"HOST:PORT"`.

    They are read through a cache of at most `max_bytes` in `cache_dir`, which a host's processes share. The object may
    be used from threads and forked workers, and pickled. It sees one version of each file: if one changes on the
    server, what is not cached of it raises `OSError`, and a new `Dataset` reads the new version.
    """

    def __init__(self, address: str, cache_dir: _Path, max_bytes: int) -> None:
        self.__setstate__((address, os.path.abspath(cache_dir), _count("max_bytes", max_bytes), time.time_ns()))
        self._client()

    def names(self) -> list[str]:
        """The relative paths of all the files, in a fixed order. Each call asks the server."""
        return self._client().names()

    def size(self, name: _Path) -> int:
        """The file's length, without fetching it."""
        return self._client().size(name)

    def path(self, name: _Path) -> Path:
        """A local, read-only copy of the file. It is not evicted until this thread calls `path` again."""
        self._held.file = None
        self._held.file = file = self._client().file(name)
        return Path(file.path)

    def open(self, name: _Path) -> BinaryIO:
        """The local copy, open for reading. It stays readable until it is closed, even if it is evicted."""
        file = self._client().file(name)
        return open(file.path, "rb")

    def read(self, name: _Path, offset: int = 0, length: int | None = None) -> bytes:
        """`length` bytes from `offset`, or as many as the file has. Only the blocks that hold them are fetched."""
        return self._client().read(name, _count("offset", offset), None if length is None else _count("length", length))

    def prefetch(self, items: Iterable[_Path | tuple[_Path, int, int]]) -> None:
        """Starts to fetch names, or ranges as `(name, offset, length)`, in the order in which they will be read.

        It returns at once, and runs only as far ahead as the cache has room. What fails is left for the read to raise.
        """
        if isinstance(items, str):
            raise TypeError("prefetch takes several names; put one in a list")
        self._client().prefetch([_wish(item) for item in items])

    def stats(self) -> CacheStats:
        cached, fetched = self._client().stats()
        return {"cached_bytes": cached, "fetched_bytes": fetched}

    def close(self) -> None:
        """Ends this process's prefetches and its connection, and lets go of its paths. A later call opens them anew."""
        self._held = threading.local()
        if client := self._clients.pop(os.getpid(), None):
            client.close()

    def __getstate__(self) -> tuple[str, str, int, int]:
        return self._settings

    def __setstate__(self, settings: tuple[str, str, int, int]) -> None:
        self._settings = settings
        self._held = threading.local()
        # By process id, since a forked child cannot use its parent's. A lock here could be held across the fork.
        self._clients: dict[int, _native.Dataset] = {}

    def __repr__(self) -> str:
        return f"braid.Dataset{self._settings[:3]!r}"

    def _client(self) -> _native.Dataset:
        if client := self._clients.get(os.getpid()):
            return client
        from braid import _native

        return self._clients.setdefault(os.getpid(), _native.Dataset(*self._settings))


class DatasetServer:
    """Serves the files under `directory`, from threads of its own, until it is closed or no longer referred to.

    `address` is `"HOST:PORT"`: a TCP port on this host, or 0 for any. Only clients with the same key can read the
    files: `BRAID_KEY`, or else the key file `~/.config/braid/key`, which is made on first use.
    """

    def __init__(self, directory: _Path, address: str) -> None:
        from braid import _native

        self._server = _native.Server(directory, address)

    @property
    def address(self) -> str:
        """Where it listens."""
        return self._server.address

    def stats(self) -> ServerStats:
        requests, sent = self._server.stats()
        return {"requests": requests, "bytes_sent": sent}

    def close(self) -> None:
        self._server.close()

    def __enter__(self) -> DatasetServer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _count(what: str, value: int) -> int:
    value = operator.index(value)
    if not 0 <= value < 1 << 63:
        raise ValueError(f"{what} is {value}; expected a number of bytes, from 0 to below 2**63")
    return value


def _wish(item: _Path | tuple[_Path, int, int]) -> tuple[_Path, tuple[int, int] | None]:
    if isinstance(item, (str, os.PathLike)):
        return item, None
    name, offset, length = item
    return name, (_count("offset", offset), _count("length", length))
