"""torch's store, with deadlines that hold: its own timeouts do not, against a silent or frozen server."""

import queue
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from preflight.node.software import torch_version
from preflight.runtime.process.children import settle, start_thread
from preflight.system import clock

T = TypeVar("T")

_ABSENT = b"\0absent"
_BATCH = 256


class StoreLost(Exception):
    """The store closed the connection, or (`silent`) did not answer in time."""

    def __init__(self, silent: bool) -> None:
        self.silent = silent


def _compare_set_crashes() -> bool:
    """Before 2.4.0, and in its early builds, it allocates without the GIL: on Python 3.12 a certain SIGSEGV."""
    return torch_version() <= (2, 4, 0)


def peek(client: Any, key: str) -> bytes | None:
    """Read a key without waiting for it. An empty value counts as none. (`Store.check` is not in torch 2.2.)

    This may wake all who wait for the key, even if it is absent. Only `request` allows for that.
    """
    if _compare_set_crashes():
        client.append(key, b"")  # So that there is something to get.
        return client.get(key) or None
    value: bytes = client.compare_set(key, _ABSENT, _ABSENT)
    return None if value in (_ABSENT, b"") else value


def delete(client: Any, key: str) -> object:
    if _compare_set_crashes():
        return client.set(key, b"")  # Were it to go between the two steps of a `peek`, that would wait for ever.
    return client.delete_key(key)


class _Client:
    """A client and the one thread that uses it."""

    def __init__(self, client: Any) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[Any], Any]]] = queue.SimpleQueue()
        self._client = client
        start_thread(self._serve)

    def _serve(self) -> None:
        while True:
            future, call = self._calls.get()
            settle(future, lambda: call(self._client))  # noqa: B023

    def submit(self, call: Callable[[Any], T]) -> "Future[T]":
        future: Future[T] = Future()
        self._calls.put((future, call))
        return future


class Store:
    """Keys under a private prefix.

    A client serialises its calls, so waits have a connection to themselves and never hold up a heartbeat.
    """

    def __init__(self, quick: Any, waiting: Any, prefix: str, timeout: float) -> None:
        self.prefix = prefix
        self._quick, self._waiting = _Client(quick), _Client(waiting)
        self._timeout = timeout

    def _key(self, key: str) -> str:
        return f"{self.prefix}/{key}"

    def result(self, future: "Future[T]") -> T:
        if not arrived(future, self._timeout):
            raise StoreLost(silent=True)
        return future.result()

    def _call(self, call: Callable[[Any], T]) -> T:
        return self.result(self._quick.submit(call))

    def send(self, key: str, value: bytes) -> "Future[None]":
        """Like `put`, without waiting. Calls reach the store in the order in which they were made."""
        return self._quick.submit(lambda client: client.set(self._key(key), value))

    def put(self, key: str, value: bytes) -> None:
        self.result(self.send(key, value))

    def put_many(self, values: Mapping[str, bytes]) -> None:
        for keys in _batches(list(values)):
            self._call(lambda client: client.multi_set([*map(self._key, keys)], [values[key] for key in keys]))  # noqa: B023

    def peek(self, key: str) -> bytes | None:
        return self.peek_many([key])[0]

    def peek_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._each_batch(keys, lambda client, batch: [peek(client, key) for key in batch])

    def get_many(self, keys: Sequence[str]) -> list[bytes]:
        """Read keys that are known to exist."""
        return self._each_batch(keys, lambda client, batch: client.multi_get(batch))

    def delete(self, keys: Sequence[str]) -> None:
        self._each_batch(keys, lambda client, batch: [delete(client, key) for key in batch])

    def _each_batch(self, keys: Sequence[str], call: Callable[[Any, list[str]], list[T]]) -> list[T]:
        batches = _batches([self._key(key) for key in keys])
        return [value for batch in batches for value in self._call(lambda client: call(client, batch))]  # noqa: B023

    def add(self, key: str, amount: int) -> int:
        return self._call(lambda client: int(client.add(self._key(key), amount)))

    def list_keys(self) -> list[str]:
        """Every key under the prefix. Empty on a torch that cannot list them."""
        every: list[str] = self._call(lambda client: client.list_keys() if hasattr(client, "list_keys") else [])
        return [key.removeprefix(self._key("")) for key in every if key.startswith(self._key(""))]

    def watch(self, keys: Sequence[str]) -> "Future[None]":
        """Done once all the keys exist. The next watch starts only then, so someone must set them."""

        def wait_for_all(client: Any) -> None:
            for batch in _batches([self._key(key) for key in keys]):
                client.wait(batch)

        return self._waiting.submit(wait_for_all)

    def request(self, values: Mapping[str, bytes], awaited: str, extra: str) -> "Future[tuple[bytes, bytes | None]]":
        """Put some values, wait until one key has a value, and read it and perhaps another.

        Shares the connection of `watch`.
        """

        def round_trip(client: Any) -> tuple[bytes, bytes | None]:
            for key, value in values.items():
                client.set(self._key(key), value)
            while not (answer := client.get(self._key(awaited))):
                time.sleep(0.01)  # Woken by someone's `peek`, which reads as an empty value.
            return answer, peek(client, self._key(extra))

        return self._waiting.submit(round_trip)


def arrived(future: "Future[Any]", seconds: float) -> bool:
    """Wait for a store call for at most this long."""
    if not clock.wait(future, seconds):
        return False
    try:
        future.result()
    except (RuntimeError, OSError) as error:  # All of torch's errors are RuntimeErrors.
        raise StoreLost(silent=False) from error
    return True


def _batches(keys: list[str]) -> list[list[str]]:
    return [keys[start : start + _BATCH] for start in range(0, len(keys), _BATCH)]
