"""Hosts in network namespaces, joined by a switch, and the faults that can strike them.

Host i is `h<i>` at 10.72.0.(10+i) on eth0, with its own host name, /etc/hosts, resolver and /dev/shm.
Nothing changes in the caller's namespaces, and labs are independent of each other.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from tests.lab.forked import Forked
from tests.lab.job import PREFLIGHT, Process, clean_env, need

MASTER_PORT = 29500
_HOLDER = """hostname "$1"; mount --bind "$2/$1.hosts" /etc/hosts; mount --bind "$2/resolv" /etc/resolv.conf
mount -t tmpfs -o size=512m tmpfs /dev/shm; echo ready; read -r _"""
_UNANSWERED = 'exec 3<>/dev/fuse; mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 x "$0"; sleep 300'


def _sh(*words, stdin=None):
    done = subprocess.run([str(word) for word in words], input=stdin, text=True, capture_output=True, env=clean_env())
    assert done.returncode == 0, f"{words}: {done.stderr}"
    return done.stdout


class Lab:
    def __init__(self, size, mtu=1500, forked=False):
        """With `forked`, `start_task` starts no new interpreter."""
        need("ip", "tc", "nft", "nsenter", "unshare", root=True)
        self.size, self._mtu, self._forked = size, mtu, forked
        self._name = f"pf-{uuid.uuid4().hex[:8]}"
        self._namespaces, self._holders, self._unprivileged = [], [], set()

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="pf-lab-"))
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for namespace in self._namespaces:
            for pid in _sh("ip", "netns", "pids", namespace).split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            _sh("ip", "netns", "del", namespace)
        for holder in self._holders:
            holder.communicate()
        shutil.rmtree(self.folder)

    def _build(self):
        for part in ("sw", *range(self.size)):
            _sh("ip", "netns", "add", f"{self._name}-{part}")
            self._namespaces.append(f"{self._name}-{part}")
        (self.folder / "resolv").write_text("nameserver 127.0.0.1\n")
        self.sh("sw", f"ip link add br0 mtu {self._mtu} up type bridge")
        for host in range(self.size):
            peer = f"name eth0 mtu {self._mtu} netns {self._name}-{host}"
            self.sh("sw", f"ip link add p{host} mtu {self._mtu} master br0 up type veth peer {peer}")
            self.sh(host, f"ip addr add {self.address(host)}/24 dev eth0; ip link set eth0 up; ip link set lo up")
            self.set_names(host)
            command = ["ip", "netns", "exec", f"{self._name}-{host}", "unshare", "--uts", "--mount", "sh", "-ec"]
            self._holders.append(
                subprocess.Popen(
                    [*command, _HOLDER, "holder", f"h{host}", self.folder],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=clean_env(),
                )
            )
            assert self._holders[-1].stdout.readline() == b"ready\n"

    @staticmethod
    def address(host):
        return f"10.72.0.{10 + host}"

    def sh(self, host, script):
        """Run a shell script in the network of a host, or of the switch ("sw")."""
        return _sh("ip", "netns", "exec", f"{self._name}-{host}", "sh", "-ec", script)

    def settle(self, host):
        """Wait until the kernel has finished bringing a host's links up, which it does up to a second late."""
        while any(
            ("LOWER_UP" in line) != ("state UP" in line)
            for line in self.sh(host, "ip -o link show type veth").splitlines()
        ):
            time.sleep(0.05)

    def command(self, host, *words, cwd=None):
        """The argv that runs `words` on a host. The process keeps its pid."""
        return ["nsenter", "-t", self._holders[host].pid, "-n", "-u", "-m", f"--wd={cwd or self.folder}", *words]

    def start(self, host, words, env=None):
        return Process(self.command(host, *words), env)

    def start_task(self, host, *flags, command=PREFLIGHT, **env):
        """Start one task of a plain RANK/WORLD_SIZE job that has a task on every host. None unsets a variable."""
        env = {"RANK": host, "WORLD_SIZE": self.size, "MASTER_ADDR": "h0", "MASTER_PORT": MASTER_PORT} | env
        env = {name: value for name, value in env.items() if value is not None}
        if host in self._unprivileged:
            return self.start(host, ["setpriv", "--bounding-set=-dac_override,-dac_read_search", *command, *flags], env)
        if self._forked:
            return Forked([*command, *flags], env, self._holders[host].pid, self.folder)
        return self.start(host, [*command, *flags], env)

    def set_names(self, host, **names):
        """Rewrite a host's /etc/hosts: every lab host, changed by `names`. None removes a name."""
        names = {"localhost": "127.0.0.1"} | {f"h{other}": self.address(other) for other in range(self.size)} | names
        lines = [f"{address} {name}\n" for name, address in names.items() if address]
        (self.folder / f"h{host}.hosts").write_text("".join(lines))

    def on(self, host, script):
        """Run a shell script among a host's own mounts, in the lab's folder."""
        # nsenter opens the working directory among the caller's mounts.
        return _sh(*self.command(host, "sh", "-ec", f"cd {self.folder}; {script}"))

    def mount_tmpfs(self, host, path, size="64m"):
        self.on(host, f"mount -t tmpfs -o size={size} tmpfs '{path}'")

    def mount_unanswered(self, host, path):
        """A FUSE mount with nobody behind it."""
        self._await_mount(host, path, self.start(host, ["sh", "-ec", _UNANSWERED, path]))

    def mount_fuse(self, hosts, source, path, **behaviour):
        """Each host gets a client of its own, with its own caches. `behaviour` is that of `fuse.Remote`."""
        command = [sys.executable, "-m", "tests.lab.fuse", self.folder / source, self.folder / path]
        for host, server in [(host, self.start(host, [*command, json.dumps(behaviour)])) for host in hosts]:
            self._await_mount(host, path, server)

    def _await_mount(self, host, path, server):
        # Not mountinfo, which also names the folder that a bind mount was made from.
        while f" {self.folder / path} fuse" not in Path(f"/proc/{self._holders[host].pid}/mounts").read_text():
            assert server.poll() is None, server.finish().text
            time.sleep(0.02)

    def obey_permissions(self, host):
        """The host's tasks lose root's right to override them. Another user might be unable to reach this Python."""
        self._unprivileged.add(host)

    def drop(self, host, match):
        """Drop the packets that arrive at a host and match an nftables expression."""
        rules = f"table inet f {{\n chain in {{\n type filter hook input priority 0\n {match} drop\n }}\n}}\n"
        _sh("ip", "netns", "exec", f"{self._name}-{host}", "nft", "-f", "-", stdin=rules)

    def partition(self, one, other):
        self.drop(one, f"ip saddr {self.address(other)}")
        self.drop(other, f"ip saddr {self.address(one)}")

    def refuse_new(self, source, target):
        self.drop(target, f"ip saddr {self.address(source)} tcp flags & (syn|ack) == syn")

    def black_hole(self, host, mtu):
        """Shrink only the switch's port. Offloads must be off, or large frames bypass the limit."""
        self._stop_offloads()
        self.sh("sw", f"ip link set p{host} mtu {mtu}")

    def _stop_offloads(self):
        for host in range(self.size):
            self.sh(host, "ip link set eth0 gso_max_segs 1")

    def lose(self, host, percent):
        """The switch drops this share of a host's packets, in each direction."""
        self._stop_offloads()
        rules = "".join(f"{way} p{host} numgen random mod 100 < {percent} drop\n" for way in ("iifname", "oifname"))
        table = f"table bridge f {{\n chain forward {{\n type filter hook forward priority 0\n {rules} }}\n}}\n"
        _sh("ip", "netns", "exec", f"{self._name}-sw", "nft", "-f", "-", stdin=table)

    def delay(self, host, ms):
        """Put a delay line between a host and the switch. A round trip takes twice `ms`."""
        need("vde_switch", "wirefilter")
        near, far, hub = f"near{host}", f"far{host}", self.folder / f"hub{host}"
        self.sh(
            "sw",
            f"ip link add line{host} up type bridge; ip link set p{host} master line{host};"
            f"ip tuntap add {near} mode tap; ip link set {near} master line{host} up txqueuelen 10000;"
            f"ip tuntap add {far} mode tap; ip link set {far} master br0 up txqueuelen 10000;"
            f"exec </dev/null >{hub}.log 2>&1; vde_switch --daemon --hub --tap {near} --sock {hub};"
            f"until [ -S {hub}/ctl ]; do sleep 0.05; done;"
            f"setsid -f sh -c 'sleep infinity | wirefilter -v {hub}:tap://{far} -d {ms}';"
            f"until ip link show {far} | grep -q 'state UP'; do sleep 0.05; done",
        )

    def rack(self, hosts, rate):
        """Move hosts to a switch of their own, whose uplink they share."""
        name, shape = f"rack{hosts[0]}", f"root tbf rate {rate} burst 128kb latency 50ms"
        self.sh(
            "sw",
            f"ip link add {name} up type bridge; ip link add u{name} master br0 up type veth peer name d{name};"
            f"ip link set d{name} master {name} up; tc qdisc add dev u{name} {shape}; tc qdisc add dev d{name} {shape};"
            + "".join(f"ip link set p{host} master {name};" for host in hosts),
        )

    def slow_host(self, host, rate):
        shape = f"root tbf rate {rate} burst 128kb latency 50ms"
        self.sh(host, f"tc qdisc add dev eth0 {shape}")
        self.sh("sw", f"tc qdisc add dev p{host} {shape}")

    def slow_link(self, one, other, rate):
        for source, target in ((one, other), (other, one)):
            self.sh(
                source,
                "tc qdisc add dev eth0 root handle 1: htb;"
                f"tc class add dev eth0 parent 1: classid 1:1 htb rate {rate} burst 128kb quantum 60000;"
                f"tc filter add dev eth0 parent 1: protocol ip u32 match ip dst {self.address(target)}/32 flowid 1:1",
            )

    def add_bridge(self, host, name="docker0", address="172.17.0.1/16"):
        """A local bridge that leads nowhere, with a port so that it has carrier."""
        self.sh(
            host,
            f"ip link add {name} up type bridge; ip link add v{name} master {name} type veth peer name w{name};"
            f"ip link set v{name} addrgenmode none; ip link set v{name} up;"
            f" ip link set w{name} addrgenmode none; ip link set w{name} up; ip addr add {address} dev {name}",
        )
