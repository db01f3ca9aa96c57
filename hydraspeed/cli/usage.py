"""`--help`. Hydra's own takes a second to list the groups, as it copies its whole store for each."""

from hydraspeed.cli.arguments import CONF, GROUPS, config_folders
from hydraspeed.config.command import Command

_TEXT = """\
Train a PyTorch model on every local device or on a SLURM cluster, and find the fastest way to.

Usage: hydraspeed [train] [GROUP=OPTION ...] [KEY=VALUE ...] [FLAG ...]
       hydraspeed eval DIR          score a checkpoint, and write its predictions
       hydraspeed plan ...          predict memory and traffic at each ZeRO stage
       hydraspeed verify ...        compare a few steps with plain PyTorch's
       hydraspeed exec SCRIPT ...   run a script that uses DeepSpeed, also through the Trainer, unchanged
       hydraspeed report DIR        write DIR/report.html
       hydraspeed export DIR OUT    write a run's model, or a multirun's winner, to OUT
       hydraspeed convert FILE      print a DeepSpeed config as an experiment overlay
       hydraspeed dashboard         create the W&B workspace

Examples
  hydraspeed train comm=fp16
  hydraspeed train task.path=book.txt trainer.steps=2000 batch.size=64
  hydraspeed train --multirun autotune=grid
  hydraspeed train --multirun search=halving optim.lr=1e-4,3e-4,1e-3
  hydraspeed train launch=slurm launch.nodes=2 launch.ranks_per_node=8
  hydraspeed train --config-dir my_conf task=my_task

Groups, to set as GROUP=OPTION
{groups}

Common keys
  batch.size, batch.mbs, batch.gas    global batch, micro-batch size, gradient accumulation steps
  trainer.steps, trainer.epochs       the run's length
  optim.lr, seed, trainer.monitor     the learning rate, the seed, and the metric that picks the best
  zero.stage                          ZeRO sharding: 0 is DDP, and 3 is FSDP
  precision, backward=recompute       mixed precision; gradient checkpointing
  launch.ranks_per_node               processes on a machine; by default one for each GPU
  output_dir, init.path               where results go, which also resumes a run; weights to start from

Flags
  --cfg job           print every key with its value, and stop
  --multirun, -m      run each combination of values such as optim.lr=1e-3,3e-4, and rank them
  --merge, --force    for export: merge a LoRA adapter into its base; replace another model in OUT
  --config-dir DIR    add your own options to the groups
  --version           print the version
  --hydra-help        Hydra's other flags, and shell completion"""


def usage(command: Command) -> str:
    folders = [CONF, *config_folders(command)]
    lines = []
    for group in GROUPS:
        options = {path.stem for folder in folders for path in (folder / group).glob("*.yaml")}
        lines.append(f"  {group:<12}{', '.join(sorted(options))}")
    return _TEXT.format(groups="\n".join(lines))
