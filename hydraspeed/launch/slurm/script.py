"""What goes into a job's sbatch script, and what the job must not inherit from the shell that queues it."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydraspeed.config.launch import SlurmSettings
from hydraspeed.disk import LATE_FILE_S
from hydraspeed.launch.slurm.commands import cores_for_each_gpu
from hydraspeed.launch.slurm.payload import pack_lines
from hydraspeed.launch.slurm.queue import slurm_folder
from hydraspeed.private.submitit import sbatch_text

# For a GPU rank's own thread, autograd's, NCCL's proxy, which spins, and gloo's sockets.
_CORES_FOR_A_GPU = 4
_OF_ANOTHER_JOB = re.compile(
    r"SLURM_(?!(CONF|CONF_SERVER|JWT|CLUSTERS)$)|SLURMD_|SRUN_|SUBMITIT_|PMIX?_(?!MCA)|OMPI_COMM_|TORCHELASTIC_"
    r"|(MASTER_ADDR|MASTER_PORT|RANK|WORLD_SIZE|LOCAL_RANK|LOCAL_WORLD_SIZE)$"
)
_GRANTED_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
# sbatch's variables beat a script's options. These would clash with one under another name, or break the job.
_CLASHES = {"time": ["TIMELIMIT"], "mem": ["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"]}
_NEVER = ["ARRAY_INX", "OUTPUT", "ERROR", "OPEN_MODE", "SIGNAL", "WAIT", "NO_REQUEUE", "CPUS_PER_GPU"]
_NEVER += ["GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK"]


def sbatch_parameters(settings: SlurmSettings, loader_workers: int) -> dict[str, Any]:
    """As submitit names them."""
    cores = _cores_for_a_rank(settings, loader_workers) * settings.ranks
    options = {name.replace("-", "_"): value for name, value in settings.sbatch_options.items()}
    return {
        "job_name": "hydraspeed",
        "nodes": settings.nodes,
        "ntasks_per_node": 1,
        "cpus_per_task": cores,
        "mem": settings.mem_gb and f"{round(settings.mem_gb * 1024)}M",
        "time": settings.time_min,
        "signal_delay_s": settings.signal_delay_s or min(120, settings.time_min * 20),
        "partition": settings.partition,
        "account": settings.account,
        "qos": settings.qos,
        "constraint": settings.constraint,
        "wckey": None,
        # srun does not inherit the core count on every version, and a dead node must end the job.
        "srun_args": [f"--cpus-per-task={cores}", "--kill-on-bad-exit=1"],
        "additional_parameters": {"requeue": True} | options,
    }


def _cores_for_a_rank(settings: SlurmSettings, loader_workers: int) -> int:
    if settings.cpus_per_rank or not settings.gpus:
        return settings.cpus_per_rank or 1 + loader_workers
    wanted = _CORES_FOR_A_GPU + loader_workers
    # More than its GPU's share would keep a job that wants whole nodes from ever starting.
    share = cores_for_each_gpu(settings.partition or os.environ.get("SBATCH_PARTITION"))
    return max(1 + loader_workers, min(wanted, share or wanted))


def unwanted_variables(parameters: Mapping[str, Any]) -> list[str]:
    """The user's other SBATCH_ variables, such as a default account, are meant for every job."""
    options = [name for name, value in (parameters | parameters["additional_parameters"]).items() if value]
    beaten = [*_NEVER, *(each for option in options for each in _CLASHES.get(option, [option.upper()]))]
    if "gpu" in os.environ.get("SBATCH_GRES", ""):
        beaten.append("GRES")
    devices = _GRANTED_DEVICES if "SLURM_JOB_ID" in os.environ else ()
    return [*filter(_OF_ANOTHER_JOB.match, os.environ), *devices, *(f"SBATCH_{name}" for name in beaten)]


def setup_lines(settings: SlurmSettings, folder: Path) -> tuple[list[str], dict[str, str]]:
    """What runs before srun, and the variables that carry its secrets."""
    lines, withheld = pack_lines(settings.setup)
    return ["set -e", *lines, "set +e", *_await_payload(folder)], withheld


def sbatch_script(settings: SlurmSettings, loader_workers: int, output: Path) -> str:
    """As submitit would write it. SLURM need not be installed."""
    folder = slurm_folder(output)
    setup, _ = setup_lines(settings, folder)
    return sbatch_text(folder, sbatch_parameters(settings, loader_workers) | {"setup": setup})


def _await_payload(folder: Path) -> list[str]:
    """submitit names the job's file only after sbatch has returned, and NFS would remember that it was not there."""
    there = shlex.quote(str(folder))
    job_id = "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
    return [
        f"for _ in {{1..{LATE_FILE_S:.0f}}}; do",
        f"    ls {there} > /dev/null && [[ -e {there}/{job_id}_submitted.pkl ]] && break",
        "    sleep 1",
        "done",
    ]
