"""A store client that never sends or asks for more than fits in one ordinary packet.

An MTU black hole swallows large packets, and a task must still be able to take part in finding it. A store that
preflight hosts limits its segment size instead, but a launcher's store is not ours to set up.
"""

import zlib
from typing import Any

_PIECE_BYTES = 800
_HEAD = b"\0pieces "


class ChunkedStore:
    """A long value is stored as numbered pieces, and then a head that lists them, so that it still appears at once."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def set(self, key: str, value: bytes) -> None:
        if len(value) > _PIECE_BYTES:
            starts, digest = range(0, len(value), _PIECE_BYTES), zlib.crc32(value)
            for number, start in enumerate(starts):
                self._client.set(f"{key}#{digest}.{number}", value[start : start + _PIECE_BYTES])
                self._client.num_keys()  # This waits for an answer, so the kernel cannot join two pieces in one packet.
            value = _HEAD + b"%d %d" % (digest, len(starts))
        self._client.set(key, value)

    def multi_set(self, keys: list[str], values: list[bytes]) -> None:
        for key, value in zip(keys, values, strict=True):
            self.set(key, value)

    def _joined(self, key: str, value: bytes) -> bytes:
        if not value.startswith(_HEAD):
            return value
        digest, count = map(int, value.removeprefix(_HEAD).split())
        return b"".join(self._client.get(f"{key}#{digest}.{number}") for number in range(count))

    def get(self, key: str) -> bytes:
        return self._joined(key, self._client.get(key))

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        return self._joined(key, self._client.compare_set(key, expected, desired))

    def multi_get(self, keys: list[str]) -> list[bytes]:
        """Only the leader reads many at once, and it is on the store's own host."""
        return [self._joined(key, value) for key, value in zip(keys, self._client.multi_get(keys), strict=True)]
