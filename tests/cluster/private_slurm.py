"""A real two-node Slurm. Each node is a network namespace, and one veth pair joins them and nothing else.

Each has its own host name, and sees the folder `shared` through its own cache. The tests see it as a file server would.
"""

import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PROGRAMS = ("ip", "munged", "slurmctld", "slurmd", "sbatch", "fusermount3")
ADDRESSES = {"n1": "10.213.0.1", "n2": "10.213.0.2"}
INTERFACE = "eth0"

CONFIG = """\
ClusterName=test
SlurmctldHost=n1({n1})
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=10
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=30
ReturnToService=2
NodeName=n1 NodeAddr={n1} CPUs=2
NodeName=n2 NodeAddr={n2} CPUs=2
PartitionName=main Nodes=n1,n2 Default=YES PriorityTier=1
PartitionName=urgent Nodes=n1,n2 PriorityTier=2 PreemptMode=OFF
PartitionName=closed Nodes=n1,n2 State=DOWN
"""
# Each command has its own host name and mounts. The working directory is entered again, through the cache.
BECOME_NODE = """
hostname "$0"; mount --bind "$1/hosts" /etc/hosts; mount --bind "$1/view-$0" "$1/shared"
cd "$PWD"; shift; exec "$@"
"""
ENTER_CONTAINER = f"""
for name in sbatch scontrol sinfo squeue srun; do mount --bind /bin/false "$(command -v $name)"; done
mount --bind "$1" "$0"; mount -t tmpfs none "$1"; cd /; shift
exec env -i PATH="$0/bin:/usr/bin:/bin" HOME="$HOME" GLOO_SOCKET_IFNAME={INTERFACE} OMP_NUM_THREADS=1 "$@"
"""
# Left to sbatch, each of these would keep a job from starting, or its steps.
IN_AN_INTERACTIVE_JOB = (
    "SBATCH_PARTITION=closed",
    "SBATCH_GPUS_PER_NODE=8",
    "SLURM_MEM_PER_CPU=4000",
    "SLURM_MEM_PER_NODE=9000",
)


def wait_until(condition, seconds=240, explain=str):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out\n{explain()}"
        time.sleep(0.2)
    return result


class Slurm:
    def __init__(self, root):
        self.root, self.shared = root, root / "shared"
        self.namespaces = {node: f"looped-{os.getpid()}-{node}" for node in ADDRESSES}
        self.environment = os.environ | {"SLURM_CONF": str(root / "slurm.conf"), "OMP_NUM_THREADS": "1"}
        self.environment["SBATCH_EXPORT"] = "NONE"  # as some sites have it

    def on(self, node, *command):
        enter = ["ip", "netns", "exec", self.namespaces[node], "unshare", "-um", "sh", "-ec", BECOME_NODE]
        return [*enter, node, str(self.root), *map(str, command)]

    def run(self, *command, cwd=None, check=True):
        """On the first node, which is also the login node."""
        result = subprocess.run(self.on("n1", *command), env=self.environment, cwd=cwd, capture_output=True, text=True)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result.stdout + result.stderr

    def looped(self, *arguments, cwd):
        return self.run("env", *IN_AN_INTERACTIVE_JOB, sys.executable, "-m", "pipeline", *arguments, cwd=cwd)

    def container(self):
        """A wrapper. Inside it there is no Slurm, no environment, and Python only at another path than outside."""
        (self.root / "image").mkdir(exist_ok=True)
        return ["unshare", "-m", "sh", "-ec", ENTER_CONTAINER, str(self.root / "image"), sys.prefix]

    def queue(self):
        """The state of each job that has not ended, by its id."""
        return dict(line.split() for line in self.run("squeue", "--noheader", "--format=%i %T").splitlines())


@contextmanager
def private_slurm(root):
    """`root` must be a short path: it holds a socket."""
    slurm = Slurm(root)
    (root / "slurm.conf").write_text(CONFIG.format(root=root, **ADDRESSES))
    (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (root / "munge.key").write_bytes(secrets.token_bytes(128))
    (root / "munge.key").chmod(0o600)
    names = {"localhost": "127.0.0.1", **ADDRESSES}
    (root / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
    slurm.shared.mkdir()
    with ExitStack() as cleanup:
        for node in ADDRESSES:
            cleanup.enter_context(_cached(slurm.shared, root / f"view-{node}"))
        for namespace in slurm.namespaces.values():
            subprocess.run(["ip", "netns", "add", namespace], check=True)
            cleanup.callback(_remove, namespace)
        peer = ["peer", "name", INTERFACE, "netns", slurm.namespaces["n2"]]
        slurm.run("ip", "link", "add", INTERFACE, "type", "veth", *peer)
        for node, address in ADDRESSES.items():
            for command in (f"address add {address}/24 dev {INTERFACE}", f"link set {INTERFACE} up", "link set lo up"):
                subprocess.run(slurm.on(node, "ip", *command.split()), check=True)

        log = cleanup.enter_context((root / "daemons.log").open("w"))

        def start(node, *command):
            subprocess.Popen(slurm.on(node, *command), env=slurm.environment, stdout=log, stderr=log)

        files = [f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("n1", "munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files)
        wait_until((root / "munge.socket").exists, 30, (root / "daemons.log").read_text)
        start("n1", "slurmctld", "-D")
        for node in ADDRESSES:
            start(node, "slurmd", "-D", "-N", node)
        states = ("sinfo", "--noheader", "--partition=main", "--format=%D %T")
        wait_until(lambda: slurm.run(*states, check=False).strip() == "2 idle", 60, (root / "daemons.log").read_text)
        yield slurm


@contextmanager
def _cached(server, view):
    view.mkdir()
    command = [sys.executable, "-m", "tests.cluster.caching_fs", server, view]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as daemon:
        try:
            wait_until(view.is_mount, 30)
            yield
        finally:
            subprocess.run(["fusermount3", "-u", "-z", view])
            daemon.kill()


def _remove(namespace):
    """All that runs in the namespace was started here."""
    for pid in subprocess.run(["ip", "netns", "pids", namespace], capture_output=True, text=True).stdout.split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    subprocess.run(["ip", "netns", "delete", namespace], check=True)
