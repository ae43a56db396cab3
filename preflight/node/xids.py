"""The NVIDIA driver's errors in the kernel log."""

import contextlib
import os
import re
import time

from preflight.model.frozen import frozen

FATAL = {
    46: "GPU stopped processing",
    48: "double-bit ECC error",
    62: "micro-controller halt",
    64: "memory repair failed",
    74: "NVLink error",
    79: "fallen off the bus",
    95: "uncontained memory error",
    109: "context switch timeout",
    110: "security fault",
    119: "GSP timeout",
    120: "GSP error",
    136: "link training failed",
    140: "unrecovered ECC error",
    143: "initialisation error",
    **dict.fromkeys((*range(144, 151), 155), "NVLink error"),
    154: "the driver asks for a recovery",
    156: "a part was retired",
    158: "fatal timeout",
}
"""After these the GPU needs a reset, unless the line says "Nonfatal" or that no recovery is needed any more."""
HARDWARE = FATAL | {
    61: "micro-controller warning",
    94: "contained memory error",
}
"""These end a job through no fault of its own. `gpu.xid` and `explain` both go by them."""


@frozen
class Xid:
    """An error that the driver wrote to the kernel log."""

    slot: str
    """The bus id without its function: 0000:3b:00."""
    code: int
    age_s: float
    on_switch: bool = False
    """A fatal SXid: `slot` is that of an NVSwitch."""

    @property
    def fatal(self) -> bool:
        return self.on_switch or self.code in FATAL


_RECORD = re.compile(r"^\d+,\d+,(?P<microseconds>\d+),[^;\n]*;(?:NVRM|nvidia-nvswitch\d*): (?P<text>.*)", re.MULTILINE)
_XID = re.compile(
    r"(?P<switch>S?)Xid \((?:PCI:)?(?P<slot>[0-9a-fA-F]+:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})[^)]*\): "
    r"(?P<code>\d{1,9})(?P<detail>.*)"
)
_RECOVERY = 154
_MOST_RECORDS = 200_000
"""Ends the reading of a log that is written as fast as it is read."""


def xids(path: str = "/dev/kmsg") -> tuple[Xid, ...] | None:
    """The Xids since the driver was loaded and the log last cleared. None if the log cannot be read."""
    try:
        log = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        with contextlib.suppress(OSError):
            os.lseek(log, 0, os.SEEK_DATA)
        text = _drain(log)
    except OSError:
        return None
    finally:
        os.close(log)
    return parse(text, time.monotonic())


def _drain(log: int) -> str:
    records = []
    for _ in range(_MOST_RECORDS):
        try:
            record = os.read(log, 8192)
        except BrokenPipeError:  # The ring buffer overtook us, and the next read goes on from its start.
            continue
        except BlockingIOError:
            break
        if not record:
            break
        records.append(record)
    return b"".join(records).decode(errors="replace")


def parse(text: str, uptime_s: float) -> tuple[Xid, ...]:
    found: list[Xid] = []
    for record in _RECORD.finditer(text):
        if record["text"].startswith("loading NVIDIA"):
            found.clear()
        elif xid := _XID.match(record["text"]):
            slot, code, detail = xid["slot"].lower(), int(xid["code"]), xid["detail"]
            if code == _RECOVERY and " to 0x0 " in detail:
                found = [each for each in found if (each.slot, each.code) != (slot, code)]
            elif detail.startswith(", Fatal") if xid["switch"] else " Nonfatal " not in detail:
                age_s = max(0.0, uptime_s - int(record["microseconds"]) / 1e6)
                found.append(Xid(slot, code, age_s, on_switch=bool(xid["switch"])))
    return tuple(found)
