"""Lines in the formats of the programs that print them."""

GPU_OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
PEER_CLOSED = "RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4711"
GLOO_TIMEOUT = "RuntimeError: [../gloo/unbound_buffer.cc:81] Timed out waiting 5000ms for recv operation to complete"
SYSTEM_ERROR = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled system error"
NO_NAME = "[W socket.cpp:601] [c10d] The IPv6 network addresses of (gpu1, 29500) cannot be retrieved (gai error: -2)"
TIME_LIMIT = "slurmstepd: error: *** JOB 41 ON gpu1 CANCELLED AT 2025-03-01T12:00:00 DUE TO TIME LIMIT ***"
QUIET = "epoch 1 batch 7\n"


def log(*lines):
    return "".join(f"{line}\n" for line in lines)


def nccl(host, text, pid=100, gpu=0):
    return f"{host}:{pid}:{pid + 9} [{gpu}] {text}"


def communicator(host, rank, size, pid=100):
    return nccl(host, f"NCCL INFO comm 0x5a10 rank {rank} nranks {size} cudaDev 0 busId 3b000 - Init COMPLETE", pid)


def lost(host, peer):
    return nccl(host, f"misc/socket.cc:49 NCCL WARN socketProgress: Connection closed by remote peer {peer}<40123>")


def watchdog(rank, seq=90, op="ALLREDUCE", size=64):
    return (
        f"[rank{rank}]:[E301 11:00:00.5 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective operation "
        f"timeout: WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran for "
        "600010 milliseconds before timing out."
    )


def work_counts(rank, enqueued, group="0"):
    return (
        f"[rank{rank}]:[E301 11:00:00.6 ProcessGroupNCCL.cpp:1785] [PG ID 1 PG GUID {group} Rank 0] Received a dump "
        f"signal due to a collective timeout. Last enqueued NCCL work: {enqueued}, last completed NCCL work: 89."
    )


def failed(code, local_rank, pid):
    return (
        f"ERROR:torch.distributed.elastic:failed (exitcode: {code}) local_rank: {local_rank} (pid: {pid}) of binary: py"
    )


def closing(pid):
    return f"WARNING:torch.distributed.elastic.multiprocessing.api:Sending process {pid} closing signal SIGTERM"


def row(host, rank, local_rank, code, pid):
    return f"[0]:\n  host : {host}\n  rank : {rank} (local_rank: {local_rank})\n  exitcode : {code} (pid: {pid})"
