"""What the probes learn of a folder."""

from dataclasses import field

from preflight.model.frozen import frozen

# Nobody else can change these behind this kernel's back, so it caches nothing stale.
_LOCAL = ("tmpfs", "ramfs", "overlay", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs")

NOT_THERE = -1
MOST_LISTED = 2000
"""Entries of one folder."""


@frozen
class Volume:
    """The mount that holds a path."""

    point: str = "/"
    filesystem: str = "unknown"
    cache_s: float | None = None
    """For how long it may hide another node's new file, if its options say."""

    @property
    def local(self) -> bool:
        return self.filesystem in _LOCAL

    def __str__(self) -> str:
        return f"the {self.filesystem} mount at {self.point}"


@frozen
class Trouble:
    """A step that failed with `errno`, or never returned."""

    step: str
    """As in "list"."""
    path: str
    volume: Volume
    errno: int | None = None
    error: str = ""

    @property
    def hung(self) -> bool:
        return self.errno is None


@frozen
class Room:
    """What this user may still add. None where the filesystem does not count it."""

    free_bytes: int | None
    free_inodes: int | None
    total_bytes: int = 0
    quota: bool = False
    """The user's quota was learnt, and is allowed for."""


@frozen
class Folder:
    """A folder, or the nearest one above it that exists."""

    path: str
    volume: Volume
    room: Room
    writable: bool
    absent: tuple[str, ...] = ()
    """The names below `path` that do not exist yet."""


@frozen
class Timing:
    files: int = 0
    size: int = 0
    seconds: float = 0

    @property
    def rate(self) -> float:
        return self.size / max(self.seconds, 1e-6)

    @property
    def slowness(self) -> float:
        """Its time over that of modest storage: 5 ms a file and 200 MB/s. Samples of other files compare by this."""
        return self.seconds / (0.005 * max(self.files, 1) + self.size / 200e6)


@frozen
class Sample:
    """A bounded part of a data set."""

    volume: Volume
    sizes: dict[str, int] = field(default_factory=dict)
    """By relative path: a file's bytes, the number of entries of a folder (which ends in a slash), or `NOT_THERE`."""
    empty: bool = False
    files: tuple[str, ...] = ()
    """Those that are read."""
    read: Timing = Timing()
    unreadable: tuple[Trouble, ...] = ()
    changing: tuple[str, ...] = ()
    """Paths whose size has changed from one look to the next."""


@frozen
class Again:
    """What the leader wants of another look at a data set."""

    paths: tuple[str, ...] = ()
    read: bool = False


@frozen
class Marker:
    """The file that a node has put in the checkpoint folder, for others to look for."""

    name: str
    volume: Volume
    levels_up: int = 0
    """It lies this far above the checkpoint folder, which does not exist yet."""
    written: Timing = Timing()
    renamed: bool = True
    seen: dict[str, bool] = field(default_factory=dict)
    """Whether this node can read others' markers, by their names."""
