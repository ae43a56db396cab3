"""What each known message means. The messages themselves are in the TOML files beside this one."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from importlib import resources
from typing import Any, Literal

from preflight.explain.phrases import Index, Phrase, template, wordings
from preflight.model.causes import Cause
from preflight.model.frozen import frozen
from preflight.node import xids

_FILES = ("resources", "storage", "gpu", "software", "network", "launch", "collectives", "endings", "background")
"""Within a role, an earlier signature is the more specific one."""


class Role(Enum):
    """What a message is evidence of. A line takes the first role that fits, and any of the last four as well."""

    FAULT = auto()
    """The process saw the cause itself."""
    CRASH = auto()
    """The process broke, for a reason of its own."""
    STOPPED = auto()
    """Something outside ended the job."""
    SYMPTOM = auto()
    """Points to a cause, but a peer's death would look the same."""
    WAITED = auto()
    LOST = auto()
    WARNING = auto()
    """Worth saying, but no failure."""
    EXIT = auto()
    """A report of how a process ended. The signature that lists its signal says what that means."""
    TEARDOWN = auto()
    HARMLESS = auto()
    VAGUE = auto()
    """A failure that does not show its cause."""
    EXCEPTION = auto()
    UNRECOGNISED = auto()
    """Has the form of an error, and counts only where nothing else shows a failure."""
    CLUE = auto()
    """Nothing by itself, but it decides the signatures that it `explains`."""
    PROGRESS = auto()
    """The job got further, so `survivable` messages before it were survived."""
    START = auto()
    """A run begins. It may be a new one, in a file that already holds another."""
    FACT = auto()


FIRST_HAND = (Role.FAULT, Role.CRASH, Role.EXCEPTION)
COMPLAINTS = (Role.WAITED, Role.LOST)
ASIDES = (Role.CLUE, Role.PROGRESS, Role.START, Role.FACT)


@dataclass(frozen=True, eq=False)
class Signature:
    """One kind of message: a table of the TOML files. `says` and `unless` are in the language of phrases.py."""

    id: str
    role: Role
    precedence: tuple[int, int]
    means: str = ""
    cause: Cause = Cause.UNKNOWN
    also: tuple[Cause, ...] = ()
    """The other candidates."""
    likely: bool = False
    """The message does not prove the cause."""
    blames: Literal["process", "host", "nobody"] = "process"
    survivable: bool = False
    """Jobs often go on after it."""
    generic: bool = False
    """A vague error that victims print too."""
    raises: bool = False
    """The clue is a line of a traceback, and decides only the exception just after it."""
    fix: str = ""
    explains: tuple[str, ...] = ()
    """The signatures that this clue decides."""
    signals: tuple[str, ...] = ()
    """The signals whose exit reports get this meaning."""
    says: tuple[Phrase, ...] = field(default=(), repr=False)
    unless: tuple[Phrase, ...] = field(default=(), repr=False)

    def vetoes(self, message: str) -> bool:
        return any(veto.pattern.search(message) for veto in self.unless)


@frozen
class Match:
    signature: Signature
    fields: dict[str, str]
    start: int


@cache
def catalogue() -> dict[str, Signature]:
    """Every signature by id, in order of precedence."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    texts = (resources.files(__name__).joinpath(f"{name}.toml").read_text("utf-8") for name in _FILES)
    tables = tomllib.loads("\n".join(texts).replace("$HARDWARE_XIDS", "|".join(map(str, xids.HARDWARE))))
    signatures = [_signature(name, place, table) for place, (name, table) in enumerate(tables.items())]
    return {signature.id: signature for signature in sorted(signatures, key=lambda each: each.precedence)}


def _signature(name: str, place: int, table: dict[str, Any]) -> Signature:
    role = Role[table["role"].upper()]
    typed: dict[str, Any] = {
        "role": role,
        "precedence": (role.value, place),
        "cause": Cause(table.get("cause", "unknown")),
        "also": tuple(map(Cause, table.get("also", ()))),
        **{key: tuple(table.get(key, ())) for key in ("explains", "signals")},
        **{key: tuple(each for text in table.get(key, ()) for each in wordings(text)) for key in ("says", "unless")},
    }
    return Signature(name, **table | typed)


@cache
def index() -> Index[Signature]:
    return Index((phrase, signature) for signature in catalogue().values() for phrase in signature.says)


def matches(message: str) -> Iterator[Match]:
    """Every signature that fits one message, once, in order of precedence."""
    last = None
    for phrase, signature in index().candidates(template(message.encode(errors="replace"))):
        if signature is last or not (found := phrase.pattern.search(message)):
            continue
        last = signature
        worked_round = signature.role is Role.FAULT and _at_info_level(message[: found.end()])
        if not worked_round and not signature.vetoes(message):
            yield Match(signature, found.groupdict(), found.start())


def _at_info_level(text: str) -> bool:
    """NCCL reports at INFO level the failures that it works round. Another message may have been glued to that one."""
    return text.rfind("NCCL INFO") > max(text.rfind("WARN"), text.rfind("Error: "))
