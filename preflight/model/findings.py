"""What a rule concludes, and whom it blames."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict

from preflight.model.causes import Cause
from preflight.model.frozen import frozen
from preflight.model.grouping import grouped
from preflight.model.secrets import mended, redacted, with_texts

Status = Literal["pass", "warn", "fail", "skip"]
StageName = Literal[
    "launch",
    "host",
    "gpu",
    "rendezvous",
    "interface",
    "transport",
    "collectives",
    "storage",
    "dataloader",
    "site",
    "stacks",
]
STAGE_NAMES: tuple[StageName, ...] = get_args(StageName)

Text = Annotated[str, AfterValidator(redacted)]
"""May quote anything. It is redacted as a record is built or read, so no format has to."""
Name = Annotated[str, AfterValidator(mended)]
"""Identifies something, so it is never hidden."""


class Record(BaseModel):
    """Base of all that a report holds."""

    # Not `defer_build`: before 2.14, pydantic cannot serialise such a model inside a value of unknown type.
    model_config = ConfigDict(frozen=True)


@frozen
class Blame:
    """Who is at fault, never who only waited. Where the evidence cannot decide, it has only `candidates`."""

    ranks: Collection[int] = ()
    hosts: Collection[str] = ()
    candidates: Sequence[str] = ()


NOBODY = Blame()
Evidence = Mapping[str, Any] | None


class Result(Record):
    """What a rule returns. A message leaves this host's name out, so that equal results of many hosts merge."""

    status: Status
    cause: Cause | None = None
    ranks: list[int] = []
    hosts: list[Name] = []
    message: Text
    fix: Text | None = None
    evidence: Annotated[dict[str, Any], AfterValidator(partial(with_texts, redacted))] = {}

    def fails(self, strict: bool = False) -> bool:
        return self.status == "fail" or (strict and self.status == "warn")


class _Named(Record):
    check: str


class Finding(Result, _Named):
    """One result. `ranks` and `hosts` are those to blame, never those that only waited."""

    @property
    def stage(self) -> str:
        return self.check.partition(".")[0]


R = TypeVar("R", bound=Result)


def passed(message: str, *, evidence: Evidence = None) -> Result:
    return Result(status="pass", message=message, evidence=dict(evidence or {}))


def skipped(reason: str, *, evidence: Evidence = None) -> Result:
    return Result(status="skip", message=reason, evidence=dict(evidence or {}))


def failed(
    cause: Cause | str, message: str, *, fix: str | None = None, blame: Blame = NOBODY, evidence: Evidence = None
) -> Result:
    """Without a `fix` of its own it gets the cause's general remedy."""
    return Result(
        status="fail",
        cause=Cause(cause),
        ranks=sorted(set(blame.ranks)),
        hosts=sorted(set(blame.hosts)),
        message=message,
        fix=fix or Cause(cause).remedy,
        evidence=({"candidates": list(blame.candidates)} if blame.candidates else {}) | dict(evidence or {}),
    )


def warned(
    cause: Cause | str, message: str, *, fix: str | None = None, blame: Blame = NOBODY, evidence: Evidence = None
) -> Result:
    return as_warning(failed(cause, message, fix=fix, blame=blame, evidence=evidence))


def as_warning(result: R) -> R:
    """The same, unable to fail the run."""
    return result.model_copy(update={"status": "warn"}) if result.status == "fail" else result


def named(check: str, result: Result) -> Finding:
    return result if isinstance(result, Finding) else Finding.model_construct(check=check, **dict(result))


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Say each finding once, with everyone it blames, in stage order. The evidence is that of the first."""
    alike = grouped(findings, lambda each: (each.check, each.status, each.cause, each.message, each.fix))
    once = [
        group[0].model_copy(
            update={
                "ranks": sorted({rank for finding in group for rank in finding.ranks}),
                "hosts": sorted({host for finding in group for host in finding.hosts}),
            }
        )
        for group in alike.values()
    ]
    order: dict[str, int] = {name: index for index, name in enumerate(STAGE_NAMES)}
    return sorted(once, key=lambda finding: order.get(finding.stage, len(order)))
