"""A real Slurm cluster in network namespaces: the nodes hp-1 and hp-2, and hp-ctl to log in to.

Each node has 8 pretend CPUs, 2 pretend GPUs and eth0 (10.71.0.1 and .2). They share the filesystem and the clock.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from tests.lab.job import SYSTEM_PATH, need

ADDRESSES = {"1": "10.71.0.1", "2": "10.71.0.2", "ctl": "10.71.0.254"}
NODES = ("1", "2")
HOOKS = {"prolog": "Prolog", "healthcheck": "HealthCheckProgram"}

_ENTER = (
    'hostname "$1" && mount --bind "$2/hosts" /etc/hosts && mount --bind "$2/resolv.conf" /etc/resolv.conf '
    '&& export SLURM_CONF="$2/slurm.conf" && shift 2 && exec "$@"'
)
_SLURM_CONF = """\
ClusterName=lab
SlurmctldHost=hp-ctl
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={dir}/munge.sock
StateSaveLocation={dir}/state
SlurmdSpoolDir={dir}/spool/%n
SlurmctldPidFile={dir}/slurmctld.pid
SlurmdPidFile={dir}/%n.pid
SlurmctldLogFile={dir}/slurmctld.log
SlurmdLogFile={dir}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=30
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=hp-[1-2] CPUs=8 RealMemory=1000 Gres=gpu:2
PartitionName=lab Nodes=hp-[1-2] Default=YES MaxTime=INFINITE State=UP
"""


def wait_for(condition, what, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.2)
    return value


def call(*words, check=True):
    """The output of a short command, run with a bare environment as an init system would."""
    done = subprocess.run(
        [str(word) for word in words], env={"PATH": SYSTEM_PATH}, capture_output=True, text=True, timeout=60
    )
    if check and done.returncode:
        raise RuntimeError(f"{words} exited {done.returncode}: {done.stderr}")
    return done.stdout


def remove_namespace(name):
    """End whatever still lives in one of the lab's own namespaces, and delete it."""

    def emptied():
        pids = call("ip", "netns", "pids", name).split()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        return not pids

    wait_for(emptied, f"the processes of {name} to end")
    call("ip", "netns", "del", name)


class SlurmLab:
    """`conf` holds more lines of slurm.conf. `hooks` maps a key of HOOKS to the text of a script."""

    def __init__(self, conf=(), hooks=None):
        self._conf, self._hooks = list(conf), hooks or {}

    def __enter__(self):
        need("ip", "unshare", "munged", "slurmctld", "slurmd", "srun", root=True)
        with contextlib.ExitStack() as stack:
            # Not under pytest's tmp_path, which is too long for a unix socket.
            self.dir = Path(tempfile.mkdtemp(prefix="pf-slurm-", dir="/tmp"))
            stack.callback(shutil.rmtree, self.dir, ignore_errors=True)
            for host in ADDRESSES:
                call("ip", "netns", "add", self._namespace(host))
                stack.callback(remove_namespace, self._namespace(host))
            self._connect()
            self._configure()
            self._start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def command(self, *words):
        """The argv that runs `words` on the login node."""
        return self.node_command("ctl", *words)

    def node_command(self, node, *words):
        """The argv that runs `words` on node 1 or 2, outside Slurm."""
        enter = ["ip", "netns", "exec", self._namespace(node), "unshare", "--uts", "--mount", "sh", "-c", _ENTER]
        return [*enter, "sh", f"hp-{node}", str(self.dir), *map(str, words)]

    def ask(self, *words):
        """The output of a short command on the login node."""
        return call(*self.command(*words))

    def _namespace(self, host):
        return f"{self.dir.name}-{host}"

    def _ip(self, host, *words):
        call("ip", "-n", self._namespace(host), *words)

    def _connect(self):
        self._ip("ctl", "link", "add", "eth0", "type", "bridge")
        for node in NODES:
            peer = ("peer", "name", "eth0", "netns", self._namespace(node))
            self._ip("ctl", "link", "add", f"port{node}", "type", "veth", *peer)
            self._ip("ctl", "link", "set", f"port{node}", "master", "eth0", "up")
        for host, address in ADDRESSES.items():
            self._ip(host, "addr", "add", f"{address}/24", "dev", "eth0")
            self._ip(host, "link", "set", "eth0", "up")
            self._ip(host, "link", "set", "lo", "up")

    def _configure(self):
        self.dir.chmod(0o755)
        for folder in ("state", "no-cgroup", "spool/hp-1", "spool/hp-2"):
            (self.dir / folder).mkdir(parents=True)
        # Slurm sets CUDA_VISIBLE_DEVICES only for character devices.
        (self.dir / "gpu0").symlink_to("/dev/null")
        (self.dir / "gpu1").symlink_to("/dev/zero")
        hook_lines = [f"{HOOKS[name]}={self.dir / name}" for name in self._hooks]
        files = {
            "hosts": "127.0.0.1 localhost\n" + "".join(f"{ip} hp-{host}\n" for host, ip in ADDRESSES.items()),
            "resolv.conf": "nameserver 127.0.0.1\n",
            "gres.conf": f"Name=gpu File={self.dir}/gpu[0-1]\n",
            # slurmd wants a cgroup back end even with no cgroup plugin; an empty folder keeps it off the real tree.
            "cgroup.conf": f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={self.dir}/no-cgroup\n",
            "slurm.conf": "\n".join([_SLURM_CONF.format(dir=self.dir), *hook_lines, *self._conf, ""]),
            "munge.key": os.urandom(64).hex(),
        }
        for name, text in (files | self._hooks).items():
            (self.dir / name).write_text(text)
        (self.dir / "munge.key").chmod(0o600)
        for name in self._hooks:
            (self.dir / name).chmod(0o755)

    def _start(self):
        paths = {"key-file": "key", "socket": "sock", "pid-file": "pid", "log-file": "log", "seed-file": "seed"}
        self.ask("munged", "--force", *(f"--{flag}={self.dir}/munge.{suffix}" for flag, suffix in paths.items()))
        self.ask("slurmctld", "-c")
        wait_for(lambda: self.ask("ss", "-Hltn", "sport = 6817"), "slurmctld to listen")
        for node in NODES:
            call(*self.node_command(node, "slurmd", "-c", "-N", f"hp-{node}"))
        up = {"idle", "drain"}
        wait_for(lambda: set(self.ask("sinfo", "-hN", "-o", "%t").split()) <= up, "both nodes to register")
