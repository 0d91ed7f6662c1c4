"""Which rank of which job this process is, from what its launcher and torch.distributed say."""

import multiprocessing
import os
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass

_LOOPBACK = ("localhost", "127.", "::1", "0.0.0.0")


@dataclass(frozen=True)
class Job:
    """What the ranks of one job have in common, and other jobs are unlikely to."""

    key: str
    start: str = ""  # what a restart may change: the count of requeues, the port, the world size
    scheduled: bool = False  # a scheduler made the key, so no later job can have it
    rendezvous: bool = False  # the ranks wait for each other, so all of them run at once
    master: str | None = None  # MASTER_ADDR or, if that is a loopback address, this host
    loopback: bool = False
    host: str = ""
    parent: int | None = None  # of ranks that mp.spawn started with nothing else to go by

    def matches(self, other: "Job") -> bool:
        # The first node may call itself localhost while the others use its name.
        masters = {self.master, other.master} if self.loopback == other.loopback else set()
        parents = {self.parent, other.parent} if self.host == other.host else set()
        return self.key == other.key and len(masters - {None}) < 2 and len(parents - {None}) < 2


@dataclass(frozen=True)
class Identity:
    rank: int
    world_size: int | None
    job: Job | None  # None for a process that is the whole job
    backend: str | None = None  # set if the rank is torch.distributed's, which has the last word
    awaits_group: bool = False  # only torch.distributed will know the rank, and does not yet
    restarts: int = 0


def process_group() -> tuple[int, int, str] | None:
    """Rank, world size and backend, without importing anything."""
    dist = sys.modules.get("torch.distributed")
    # The module may be half imported or built without support, or the group may just have gone.
    with suppress(AttributeError, RuntimeError, ValueError):
        if dist is not None and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size(), str(dist.get_backend())
    return None


def group_size() -> int:
    group = process_group()
    return group[1] if group else 1


def identify() -> Identity:
    group = process_group()
    rank, world_size = group[:2] if group else _from_launcher()
    spawned = multiprocessing.parent_process() is not None
    # mp.spawn sets no variable, and Lightning's launcher sets all but RANK.
    awaits_group = (
        group is None
        and _number("RANK") is None
        and (spawned or (rank is None and (_number("WORLD_SIZE") or 1) > 1))
    )
    alone = (rank is None or world_size == 1) and "TORCHELASTIC_RUN_ID" not in os.environ
    return Identity(
        rank or 0,
        1 if rank is None else world_size,
        None if alone else _job(world_size, group is not None),
        group[2] if group else None,
        awaits_group,
        (_number("SLURM_RESTART_COUNT") or 0) + (_number("TORCHELASTIC_RESTART_COUNT") or 0),
    )


def _number(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() and len(value) < 10 else None


def _slurm_tasks() -> int | None:
    tasks = _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS")
    # A batch script has the job's variables too, but it is one process, outside any step.
    in_step = any(name in os.environ for name in ("SLURM_STEP_ID", "SLURM_STEPID"))
    in_batch_script = "SLURM_JOB_NODELIST" in os.environ and not in_step
    return 1 if in_batch_script or _in_slurms_shell() else tasks


def _in_slurms_shell() -> bool:
    """Whether this was typed into `srun --pty bash`, whose other tasks have nothing to run."""
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_PROCID"):
        return False
    # A shell with a prompt puts each command into a process group of its own. A task's script, or
    # a task that is the job itself, does not.
    with suppress(ProcessLookupError):
        if task := _number("SLURM_TASK_PID"):
            return os.getpgid(task) != os.getpgrp()
    return True


def _is_pmi_of_shell() -> bool:
    """Slurm's PMI plugin gives that shell a rank too. `mpiexec` has a name of its own for it."""
    return _in_slurms_shell() and "MPI_LOCALRANKID" not in os.environ


def _from_launcher() -> tuple[int | None, int | None]:
    """The innermost launcher comes first: torchrun and mpirun are often started by Slurm."""
    for rank, size in (
        ("RANK", "WORLD_SIZE"),  # torchrun, Accelerate, DeepSpeed, Ray Train, Kubeflow
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
    ):
        if _number(rank) is not None and not (rank == "PMI_RANK" and _is_pmi_of_shell()):
            return _number(rank), _number(size)
    if _number("SLURM_PROCID") is not None and _slurm_tasks() != 1:
        return _number("SLURM_PROCID"), _slurm_tasks()
    return None, None


def _job(world_size: int | None, grouped: bool) -> Job:
    get = os.environ.get
    start = f"{_number('SLURM_RESTART_COUNT') or 0} {world_size}"
    host, master, port = socket.gethostname(), get("MASTER_ADDR"), get("MASTER_PORT")
    loopback = master is not None and master.startswith(_LOOPBACK)
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        if loopback and _number("LOCAL_WORLD_SIZE") == world_size:
            # Each of the scheduler's tasks may have started a group of its own on its node.
            start += f" {host} {port}"
        if "OMPI_COMM_WORLD_RANK" in os.environ and (name := get("PMIX_NAMESPACE")):
            return Job(f"mpi {get('SLURM_JOB_ID')} {name}", start, scheduled=True)
        if get("SLURM_JOB_ID") and (_slurm_tasks() or 1) > 1:
            step = get("SLURM_STEP_ID") or get("SLURM_STEPID")
            return Job(f"slurm {get('SLURM_JOB_ID')} {step}", start, scheduled=True)

    if loopback:
        several_nodes = (_number("LOCAL_WORLD_SIZE") or world_size) != world_size
        master = None if several_nodes else host
    # torchrun's id outlasts a restart, while its port may not. "none" is its default.
    name = get("TORCHELASTIC_RUN_ID", "none")
    parent = multiprocessing.parent_process()
    return Job(
        f"{get('SLURM_JOB_ID')} {port if name == 'none' else name}",
        f"{start} {port}",
        rendezvous=grouped or port is not None,
        master=master,
        loopback=loopback,
        host=host,
        parent=parent.pid if parent and port is None else None,
    )
