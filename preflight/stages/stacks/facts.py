"""What is seen of a running job."""

from typing import NamedTuple

from preflight.model.frozen import frozen


class Frame(NamedTuple):
    file: str
    line: int
    function: str


@frozen
class Process:
    """A rank of the training, as its environment describes it."""

    pid: int
    rank: int | None = None
    world: int | None = None


@frozen
class Place:
    """Where a rank's main thread spent most of a sample."""

    key: str
    """Equal for equal stacks, whatever folder each host has the code in."""
    line: str
    """The deepest line of the user's own code."""
    waits_in: str = ""
    """The call in which it waits for other ranks, or for its GPU."""
    in_loader: bool = False
    stack: tuple[str, ...] = ()
    """Its deepest frames, the deepest last."""


@frozen
class Sample:
    process: Process
    place: Place | None = None
    error: str = ""
    """Why there is no place."""
    moved: bool = False
    """It was seen in several places, or it ran collectives."""
    stuck: bool = False
    """It was in one place nearly all the time, as in a loop that polls."""
    stopped: bool = False
    on_gpu: bool = False
    worker_line: str = ""
    """Where a worker of its dataloader is stuck."""


@frozen
class NodeSample:
    samples: tuple[Sample, ...] = ()
    problem: str = ""
    """Why this node's ranks could not all be read."""
    fix: str = ""
