"""The roll call: who came, who did not, and which ranks each task runs."""

from collections import Counter
from collections.abc import Mapping, Sequence

from preflight.checks.rendezvous.store import CONNECT, lone_pod_hint
from preflight.model.causes import Cause
from preflight.model.findings import Check, Finding
from preflight.model.job import Place, Seat
from preflight.model.launch import Launch
from preflight.model.meeting import Arrival, Note, Roll
from preflight.model.text import counted, host_ranges, number_ranges, ranks_text

ROLL = Check("rendezvous.roll-call", "Did every task arrive, once, and agree on the size of the job?")
NODES = Check("rendezvous.nodes", "Does the job span as many nodes as --expect-nodes says?")


def believed_world(arrivals: Sequence[Arrival]) -> int:
    """The size that most tasks give. In a tie the larger, so that the roll call waits for a deciding vote."""
    votes = Counter(arrival.world for arrival in arrivals)
    return max(votes, key=lambda world: (votes[world], world))


def missing_tasks(arrivals: Sequence[Arrival]) -> list[int]:
    return sorted(set(range(believed_world(arrivals))) - {arrival.task for arrival in arrivals})


def contradictory(arrivals: Sequence[Arrival]) -> bool:
    """The roll call has failed already, whoever else comes."""
    return (
        len({arrival.task for arrival in arrivals}) < len(arrivals) or len({arrival.world for arrival in arrivals}) > 1
    )


def take_roll(
    arrivals: Sequence[Arrival], notes: Mapping[int, Note], launch: Launch, store: str, waited_s: float
) -> Roll:
    """The leader's arrival comes first."""
    missing = missing_tasks(arrivals)
    failures = _sizes_disagree(arrivals) + _duplicates(arrivals, missing)
    # Beside a duplicate or a wrong size, a gap is the same mistake seen from the other side.
    failures += absences([task for task in missing if task in notes or not failures], arrivals, notes, launch, store)
    seats = seated(arrivals, numbered=not failures)
    if failures:
        absent = [(task, _host_of(task, notes, launch)) for task in missing]
        return Roll(failures, seats, believed_world(arrivals), whole=False, absent=absent)
    ranks = sum(len(seat.places) for seat in seats)
    passed = ROLL.passed(f"{ranks} of {counted(ranks, 'rank')} in {waited_s:.1f} s", tasks=len(seats), headline=True)
    return Roll([passed], seats, ranks, whole=True, absent=[])


def _host_of(task: int, notes: Mapping[int, Note], launch: Launch) -> str | None:
    if task in notes:
        return notes[task].host
    return launch.task_hosts[task] if task < len(launch.task_hosts) else None


def _sizes_disagree(arrivals: Sequence[Arrival]) -> list[Finding]:
    votes = Counter(arrival.world for arrival in arrivals)
    if len(votes) == 1:
        return []
    world = believed_world(arrivals)
    sides = {size: [arrival for arrival in arrivals if arrival.world == size] for size, _ in votes.most_common(4)}
    said = [
        f"{size} on {host_ranges(each.host for each in side)} ({ranks_text(each.task for each in side)})"
        for size, side in sides.items()
    ]
    message = f"The tasks disagree on the world size: {'; '.join(said)}."
    if list(votes.values()).count(votes[world]) > 1:
        return [ROLL.failed(Cause.WORLD_SIZE_MISMATCH, message, candidates=said)]
    odd = [arrival for arrival in arrivals if arrival.world != world]
    fix = f"Set WORLD_SIZE={world} on every task, and start exactly {world}."
    return [
        ROLL.failed(
            Cause.WORLD_SIZE_MISMATCH, message, fix=fix, ranks=[a.task for a in odd], hosts=[a.host for a in odd]
        )
    ]


def _duplicates(arrivals: Sequence[Arrival], missing: Sequence[int]) -> list[Finding]:
    claims = Counter(arrival.task for arrival in arrivals)
    rivals = [arrival for arrival in arrivals if claims[arrival.task] > 1]
    if not rivals:
        return []
    ranks, hosts = [rival.task for rival in rivals], [rival.host for rival in rivals]
    gap = f", and none claims {ranks_text(missing)}" if missing else ""
    message = f"{len(rivals)} tasks on {host_ranges(hosts)} claim {ranks_text(ranks)}{gap}."
    return [ROLL.failed(Cause.RANK_DUPLICATE, message, ranks=ranks, hosts=hosts, unclaimed=number_ranges(missing))]


def absences(
    missing: Sequence[int], arrivals: Sequence[Arrival], notes: Mapping[int, Note], launch: Launch, store: str
) -> list[Finding]:
    """Why tasks are missing, as far as the notes that they left can tell."""
    findings = [failure for task in missing if task in notes for failure in notes[task].failures]
    if kept_out := [notes[task] for task in missing if task in notes and notes[task].filtered]:
        findings.append(_filtered(kept_out, arrivals, store))
    if silent := [task for task in missing if task not in notes or not (notes[task].filtered or notes[task].failures)]:
        hosts = [host for task in silent if (host := _host_of(task, notes, launch))]
        message = (
            f"{ranks_text(silent).capitalize()} did not arrive at {store} ({len(arrivals)} of "
            f"{believed_world(arrivals)} tasks did): never started, ended early, or cannot reach it."
            + lone_pod_hint(launch)
        )
        fix = (
            f"Read the output and the report of {ranks_text(silent)}. If the start was only slow, raise --join-timeout."
        )
        findings.append(ROLL.failed(Cause.RANK_MISSING, message, fix=fix, ranks=silent, hosts=hosts))
    return findings


def _filtered(kept_out: Sequence[Note], arrivals: Sequence[Arrival], store: str) -> Finding:
    master, hosts = arrivals[0], {note.host for note in kept_out}
    message = f"A firewall drops connections to {store} from {host_ranges(hosts)}, but lets another port through."
    fix = f"Open that TCP port between the hosts, or choose another MASTER_PORT than the one in {store}."
    if any(arrival.network != master.network for arrival in arrivals):
        return CONNECT.failed(
            Cause.MASTER_UNREACHABLE, message, fix=fix, ranks=[note.task for note in kept_out], hosts=hosts
        )
    if len(hosts) > 1:
        return CONNECT.failed(Cause.MASTER_UNREACHABLE, message, fix=fix, ranks=[master.task], hosts=[master.host])
    candidates = [f"a firewall on {host}" for host in (master.host, *hosts)]
    return CONNECT.failed(Cause.MASTER_UNREACHABLE, message, fix=fix, candidates=candidates)


def latecomers(late: Sequence[Arrival], holders: Mapping[int, Seat], world: int) -> list[Finding]:
    """Tasks that came after the roll call had closed. One that was only missing has been named already."""
    findings = []
    for arrival in late:
        if arrival.world != world:
            message = (
                f"An extra task on {arrival.host} claims rank {arrival.task} of {arrival.world}, in a job of {world}."
            )
            findings.append(ROLL.failed(Cause.WORLD_SIZE_MISMATCH, message, ranks=[arrival.task], hosts=[arrival.host]))
        elif holder := holders.get(arrival.task):
            message = (
                f"A second task, on {arrival.host}, claims rank {arrival.task}; or another job uses the same port."
            )
            findings.append(
                ROLL.failed(Cause.RANK_DUPLICATE, message, ranks=holder.ranks, hosts=[holder.host, arrival.host])
            )
    return findings


def too_late(arrival: Arrival, verdict: Sequence[Finding], world: int) -> list[Finding]:
    """A latecomer's own account. `verdict` is what the roll call found without it."""
    if failures := [finding for finding in verdict if finding.fails()]:
        return failures
    return latecomers([arrival], {arrival.task: seated([arrival], numbered=False)[0]}, world)


def seated(arrivals: Sequence[Arrival], numbered: bool) -> list[Seat]:
    """Give each task its node, its GPUs and its ranks, in task order. Unless `numbered`, ranks are the launcher's."""
    order = sorted(range(len(arrivals)), key=lambda index: arrivals[index].task)
    nodes: dict[tuple[str, str], list[int]] = {}
    for index in order:
        nodes.setdefault((arrivals[index].host, arrivals[index].network), []).append(index)
    local_ranks = {index: position for members in nodes.values() for position, index in enumerate(members)}
    devices = {i: _devices(arrivals[i], local_ranks[i], len(members)) for members in nodes.values() for i in members}
    totals = {
        key: (node, len(members), sum(len(devices[i]) for i in members))
        for node, (key, members) in enumerate(nodes.items())
    }
    seats, next_rank = {}, 0
    for task, index in enumerate(order):
        arrival = arrivals[index]
        places = tuple(
            Place(next_rank + i if numbered else arrival.task, device) for i, device in enumerate(devices[index])
        )
        next_rank += len(places)
        node, tasks, ranks = totals[arrival.host, arrival.network]
        seats[index] = Seat(task, arrival.host, arrival.machine, node, local_ranks[index], places, tasks, ranks)
    return [seats[index] for index in range(len(arrivals))]


def _devices(arrival: Arrival, position: int, node_tasks: int) -> list[int | None]:
    count = arrival.nproc or (arrival.gpus if node_tasks == 1 and not arrival.one_rank else 0) or 1
    if not arrival.gpus:
        return [None] * count
    if count == 1 and arrival.device is not None:
        return [arrival.device]
    # A task that sees just as many GPUs as it has ranks has been given its own.
    first = 0 if arrival.gpus == count else count * (position if arrival.local_rank is None else arrival.local_rank)
    return list(range(first, first + count))


def node_count(seats: Sequence[Seat], expected: int) -> Finding:
    hosts = {seat.node: seat.host for seat in seats}
    if len(hosts) >= expected:
        return NODES.passed(f"{counted(len(hosts), 'node')}, {expected} expected")
    message = f"The job spans {len(hosts)} of the {expected} nodes of --expect-nodes: {host_ranges(hosts.values())}."
    return NODES.failed(
        Cause.WORLD_SIZE_MISMATCH, message, fix=f"Start it on all {expected}, as with `srun -N{expected}`."
    )
