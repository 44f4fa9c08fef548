"""Reads a task's place in a Slurm job step, and its share of the node's GPUs."""

import os
import re
from typing import NamedTuple

from interventions.errors import InputError

_PORTS = range(61440, 65536)


class Task(NamedTuple):
    """One of the processes that `srun` started.

    Attributes:
        number: Its number among all the tasks, from 0.
        total: How many tasks there are.
        first_node: The name of the node that runs task 0.
        last_node: The same name, if there is only one node.
        port: One that all the job's tasks agree on, and that another job is unlikely to take.
    """

    number: int
    total: int
    first_node: str
    last_node: str
    port: int


def task() -> Task | None:
    """Returns this process's task, or None if `srun` did not start it."""
    names = ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_NODELIST", "SLURM_JOB_ID")
    # mpirun starts its helpers with srun, and its processes inherit their variables.
    if "OMPI_COMM_WORLD_SIZE" in os.environ or not all(map(os.environ.get, names)):
        return None
    number, count, nodes, job = (os.environ[name] for name in names)
    # A list such as gpu[01-04,07],big1 names the nodes gpu01 to gpu04, gpu07 and big1.
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
    last = re.sub(r"\[[^\]]*?(\d+)\]", r"\1", nodes).split(",")[-1]
    return Task(int(number), int(count), first, last, _PORTS[int(job) % len(_PORTS)])


def own_gpus() -> list[int] | None:
    """Returns which of the GPUs that this task sees are its own. None means all of them."""
    if (tasks := _tasks_on_this_node()) == 1:
        return None
    place = int(os.environ["SLURM_LOCALID"])
    if not (visible := os.environ.get("CUDA_VISIBLE_DEVICES")):
        # Slurm manages no GPUs here, so their number is not known.
        return [place]
    if _has_gpus_to_itself(count := len(visible.split(","))):
        return None
    share, left_over = divmod(count, tasks)
    if left_over:
        raise InputError(
            f"The {tasks} tasks on this node cannot share its {count} GPUs evenly. Use "
            "--ntasks-per-node=1, or set JAX_LOCAL_DEVICE_IDS for each task."
        )
    return list(range(place * share, (place + 1) * share))


def _tasks_on_this_node() -> int:
    # 2(x3),1 means two tasks on each of three nodes, and one on the fourth.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return counts[int(os.environ.get("SLURM_NODEID", "0"))] if counts else 1


def _has_gpus_to_itself(visible: int) -> bool:
    """Says whether Slurm shows each task only its own GPUs, as --gpus-per-task makes it do."""
    # The value may name a type, as in h100:2.
    per_task = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    on_node = int(os.environ.get("SLURM_GPUS_ON_NODE") or visible)
    return visible == 1 or visible < on_node or per_task == str(visible)
