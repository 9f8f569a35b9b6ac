"""A real Slurm on this machine: munged, slurmctld and slurmd, with a key of their own and ports on loopback."""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jobs.processes.process import Process
from rollyard.api_keys import is_loopback
from tests.support.helpers import closed_port, wait_until

_SEARCHED = f"{os.environ['PATH']}:/usr/sbin"
_HOST = socket.gethostname().partition(".")[0]
# No cgroups are needed, and the node may claim more CPUs than it has.
_SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
MessageTimeout=4
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=here NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000 Gres=gpu:2
NodeName=there NodeHostname=elsewhere NodeAddr=127.0.0.1 Port={ports[2]} State=CLOUD
PartitionName=main Nodes=here Default=YES
PartitionName=urgent Nodes=here PriorityTier=9
PartitionName=closed Nodes=here State=DOWN
PartitionName=far Nodes=there
PrivateData=cloud
"""


def obstacle():
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    if missing := [each for each in programs if not shutil.which(each, path=_SEARCHED)]:
        return f"Slurm needs {', '.join(missing)}"
    if not is_loopback(socket.gethostbyname(_HOST)):
        return "Slurm listens at the address of this host's name, which is not loopback"
    return None


class Cluster:
    def __init__(self, folder, undo):
        self.folder, self._undo = folder, undo
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf")}

    def start(self, name, *arguments):
        command = [shutil.which(name, path=_SEARCHED), *map(str, arguments)]
        quiet = ["sh", "-c", f'exec "$@" >>{self.folder}/{name}.out 2>&1', "sh", *command]
        return self._undo.enter_context(Process(quiet, {"PATH": _SEARCHED, **self.variables}, grace_seconds=3))

    def start_controller(self):
        self.controller = self.start("slurmctld", "-D")
        wait_until(lambda: "UP" in self.call("scontrol", "ping", check=False))

    def call(self, *command, check=True):
        done = subprocess.run(command, env=os.environ | self.variables, capture_output=True, text=True, check=False)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def jobs(self):
        """Maps the id of each job that has not ended to its state."""
        return dict(line.split() for line in self.call("squeue", "-h", "-o", "%i %T").splitlines())

    def clear(self):
        if jobs := self.jobs():
            self.call("scancel", *jobs)
        wait_until(lambda: not self.jobs())


@contextmanager
def cluster():
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # short enough for a socket
        (key := folder / "munge.key").touch(mode=0o600)
        key.write_bytes(secrets.token_bytes(64))
        with closed_port() as first, closed_port() as second:
            ports = first, second, undo.enter_context(closed_port())
        (folder / "slurm.conf").write_text(
            _SETTINGS.format(host=_HOST, ports=ports, user=getpass.getuser(), folder=folder)
        )
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        for name in ("state", "spool"):
            (folder / name).mkdir()
        made = Cluster(folder, undo)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        made.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        made.start_controller()
        made.start("slurmd", "-D", "-N", "here")
        wait_until(lambda: made.call("sinfo", "-h", "-p", "main", "-o", "%t") == "idle")
        yield made
