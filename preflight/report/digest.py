"""What a report comes to, in the words that every format shares."""

import shlex
from collections.abc import Iterable
from typing import Literal

from preflight.model.causes import Cause
from preflight.model.findings import Finding, Status, merged
from preflight.model.frozen import frozen
from preflight.model.grouping import grouped
from preflight.model.report import RankReport, RankVerdict, Summary, Verdict, faulty_hosts
from preflight.model.text import batches_text, clipped, counted, host_ranges, is_ip_address, ranks_text
from preflight.report.summary import Report

WORST_FIRST: tuple[Status, ...] = ("fail", "warn", "pass", "skip")
VERDICTS: tuple[Verdict | Literal["missing"], ...] = ("fail", "missing", "blocked", "pass")
CPU_ONLY = "GPUs and NCCL were not tested"
NODE_LIST = "SLURM_STEP_NODELIST"

_HEADLINES = (
    *("host.software", "gpu.present", "rendezvous.roll-call", "interface.selection", "transport.topology"),
    *("transport.shm", "collectives.bandwidth", "collectives.values", "storage.checkpoint", "storage.data"),
    *("dataloader.speed", "dataloader.run", "dataloader.cores"),
)
"""The checks that speak for a stage that passed, the best first."""


@frozen
class StageResult:
    """One stage's worst status, the finding that speaks for it, and all its findings."""

    name: str
    headline: Finding
    findings: list[Finding]

    @property
    def status(self) -> Status:
        return self.headline.status

    @property
    def aside(self) -> str:
        """What keeps a pass honest, or the loader's speed where a problem has taken its place."""
        rates = [each.evidence.get("batches_per_s") for each in self.findings if each.check == "dataloader.run"]
        if self.status != "pass" and rates and isinstance(rates[0], float):
            return f"({batches_text(rates[0])})"
        skipped = {finding.check for finding in self.findings if finding.status == "skip"}
        return f"({counted(len(skipped), 'check')} skipped)" if skipped and self.status == "pass" else ""


def stage_results(report: Report) -> list[StageResult]:
    stages = grouped(merged(report.findings), lambda finding: finding.stage)
    return [StageResult(name, min(findings, key=_claim_to_headline), findings) for name, findings in stages.items()]


def _claim_to_headline(finding: Finding) -> tuple[int, int]:
    speaks = finding.status == "pass" and finding.check in _HEADLINES
    return WORST_FIRST.index(finding.status), _HEADLINES.index(finding.check) if speaks else len(_HEADLINES)


def by_check(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    """Each check's findings, the worst first."""
    checks = grouped(findings, lambda finding: finding.check)
    return {check: sorted(found, key=_claim_to_headline) for check, found in checks.items()}


def problems(report: Report) -> list[Finding]:
    """Failures, then warnings. Each cause comes once before any comes twice, so that a short list shows them all."""
    seen: dict[tuple[Status, Cause | None], int] = {}
    places = []
    for finding in merged(finding for finding in report.findings if finding.status in ("fail", "warn")):
        kind = finding.status, finding.cause
        seen[kind] = seen.get(kind, 0) + 1
        places.append(((finding.status == "warn", seen[kind]), finding))
    return [finding for _, finding in sorted(places, key=lambda place: place[0])]


def tally(findings: Iterable[Finding], more: bool = False) -> str:
    """Such as "2 failures and 1 warning"."""
    statuses = [finding.status for finding in findings]
    counts = {"failure": statuses.count("fail"), "warning": statuses.count("warn")}
    return " and ".join(counted(count, f"more {noun}" if more else noun) for noun, count in counts.items() if count)


def roll(report: Report) -> list[RankVerdict]:
    """The ranks that this report speaks for."""
    if isinstance(report, Summary):
        return report.ranks
    return [RankVerdict(rank=report.rank, host=report.host, verdict=report.verdict)]


def job_facts(report: Report) -> list[str]:
    """["slurm job 70.0", "2 nodes", "8 ranks", "NCCL 2.27.5", "store hp-1:23070"], as far as they are known."""
    name = report.run_id.removeprefix(f"{report.launcher}-")
    facts = [f"{report.launcher} {'run' if report.launcher == 'local' else 'job'} {name}"]
    if isinstance(report, RankReport):
        facts.append(f"rank {report.rank} of {report.world_size} on {report.host}")
    else:
        hosts = {rank.host for rank in report.ranks}
        if nodes := len(hosts - {None}):
            partial = None in hosts or len(report.ranks) < report.world_size
            facts.append(counted(nodes, "node") + (" seen" if partial else ""))
        facts.append(counted(report.world_size, "rank"))
    if report.dropped:
        facts.append(f"without {hosts_within(report.dropped, 50)}")
    if report.backend:
        facts.append(f"NCCL {report.versions.get('nccl', '')}".strip() if report.backend == "nccl" else "gloo")
    return [*facts, f"store {report.store}"] if report.store else facts


def identity(report: Report) -> dict[str, str]:
    """Which run this is, for machines. The names are fixed, since they become label names."""
    versions = {name: report.versions.get(name, "") for name in ("preflight", "torch", "cuda", "nccl", "driver")}
    facts = {"run_id": report.run_id, "launcher": report.launcher, "backend": report.backend or ""} | versions
    return {name: value for name, value in facts.items() if value}


def outcome(report: Report) -> str:
    """The job's result in one word. A blocked rank is part of a job that failed."""
    if report.verdict != "pass":
        return "FAILED"
    # `preflight node` does not fail a node for its own deadline.
    return "INCOMPLETE" if any(finding.cause is Cause.TIME_LIMIT for finding in report.findings) else "PASSED"


def culprits(finding: Finding, limit: int = 50) -> str:
    """Such as "hp-2 (ranks 4-7)", or nothing where nobody is blamed."""
    hosts, ranks = hosts_within(finding.hosts, limit), ranks_within(finding.ranks, limit)
    return f"{hosts} ({ranks})" if hosts and ranks else hosts or ranks


def hosts_within(hosts: Iterable[str], limit: int) -> str:
    names = set(hosts)
    return _shortened(host_ranges(names), len(names), limit)


def ranks_within(ranks: Iterable[int], limit: int) -> str:
    numbers = set(ranks)
    return _shortened(ranks_text(numbers), len(numbers), limit) if numbers else ""


def _shortened(ranges: str, count: int, limit: int) -> str:
    if count == 1:
        return clipped(ranges, max(limit, 100))
    if len(ranges) <= limit:
        return ranges
    ending = f"... {count} in all"
    start = ranges[: limit - len(ending)]
    # Cut between entries: half a number would name somebody else.
    return (start[: start.rfind(",") + 1] or start) + ending


def evidence_lines(finding: Finding, key: str) -> list[str]:
    """Evidence that is text or a list, as lines."""
    value = finding.evidence.get(key) or []
    return [line for item in (value if isinstance(value, list) else [value]) for line in split_lines(str(item))]


def split_lines(text: str) -> list[str]:
    return text.replace("\r\n", "\n").strip("\n").split("\n")


def candidates(finding: Finding) -> list[str]:
    """Who might be at fault, where the evidence could not decide."""
    return [] if finding.ranks or finding.hosts else evidence_lines(finding, "candidates")


def good_hosts(summary: Summary) -> set[str]:
    """Those on which every rank came, and none is to blame."""
    unfit = {rank.host for rank in summary.ranks if rank.verdict in ("fail", "missing")}
    return {rank.host for rank in summary.ranks if rank.host and rank.host not in unfit}


def exclude_option(report: Report) -> str | None:
    """The sbatch option that keeps the next job off the hosts that failed, if that would help."""
    in_slurm = report.launcher == "slurm" or report.slurm
    # One rank's report does not list the job's hosts, so it cannot tell some of them from all.
    if not in_slurm or not isinstance(report, Summary):
        return None
    faulty = faulty_hosts(report)
    return f"--exclude={shlex.quote(host_list(report, faulty))}" if faulty else None


def pods_nodes(report: Report) -> list[str]:
    """Such as "train-1 runs on node gpu-7", for each pod that is to blame."""
    blamed = {host for finding in report.findings if finding.fails(report.strict) for host in finding.hosts}
    return [f"{pod} runs on node {node}" for pod, node in sorted(report.kubernetes_nodes.items()) if pod in blamed]


def cordon_command(report: Report) -> str | None:
    """For the Kubernetes nodes of the pods that failed as they would not elsewhere."""
    if not isinstance(report, Summary) or not report.kubernetes_nodes:
        return None
    # A pod dies or stalls by its own limits far more often than by its node.
    others = [each for each in report.findings if each.cause not in (Cause.RANK_CRASHED, Cause.RANK_STALLED)]
    pods = faulty_hosts(report.model_copy(update={"findings": others}))
    nodes = sorted({node for pod, node in report.kubernetes_nodes.items() if pod in pods})
    return shlex.join(["kubectl", "cordon", *nodes]) if nodes else None


def host_list(summary: Summary, hosts: Iterable[str]) -> str:
    """As Slurm takes it. Its names for the nodes lack the domain, unless the job's own list shows otherwise."""
    lists = (found.evidence.get(NODE_LIST) for found in summary.findings if found.check == "launch.detected")
    short = (summary.slurm or summary.launcher == "slurm") and not any("." in str(nodes) for nodes in lists)
    return host_ranges(map(without_domain, hosts) if short else hosts)


def without_domain(host: str) -> str:
    return host if is_ip_address(host) else host.partition(".")[0]
