"""torchrun, and the launchers built on it: torch.distributed.launch and accelerate."""

from preflight.launch.allocation import in_step
from preflight.launch.naming import run_id
from preflight.launch.variables import Variables, same_host
from preflight.model.launch import FileAddress, Launch, TcpAddress


def present(env: Variables) -> bool:
    return "TORCHELASTIC_RUN_ID" in env


def read(env: Variables) -> Launch:
    name = env.get("TORCHELASTIC_RUN_ID")
    rank, world = env.place("RANK", "WORLD_SIZE")
    local_rank, local_world = env.position("LOCAL_RANK", "LOCAL_WORLD_SIZE")
    agents = env.number("GROUP_WORLD_SIZE", low=1)
    # An agent counts only the restarts that its own workers caused, so after one the nodes disagree.
    restarts = env.number("TORCHELASTIC_RESTART_COUNT") if agents == 1 else None
    return Launch(
        "torchrun",
        # A static rendezvous calls every run "none".
        run_id("torchrun", None if name == "none" else name, env.port("MASTER_PORT"), restarts=restarts),
        rank,
        world,
        _address(env),
        local_rank=local_rank,
        local_world=local_world,
        nodes=agents,
        one_rank=True,
        shared_output=agents == 1 or in_step(env),
    )


def _address(env: Variables) -> TcpAddress | FileAddress | None:
    if not env.given:
        env.require("MASTER_ADDR", "MASTER_PORT")
    master = env.master()
    if master and (not env.given or _same(env.given, master)):
        return TcpAddress(master.host, master.port, agent=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True")
    return env.given


def _same(given: TcpAddress | FileAddress, master: TcpAddress) -> bool:
    return isinstance(given, TcpAddress) and given.port == master.port and same_host(given.host, master.host)
