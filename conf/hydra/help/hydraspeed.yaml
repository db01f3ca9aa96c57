app_name: hydraspeed
header: ""
footer: ""
template: |-
  Train a PyTorch model on every local device or on a SLURM cluster, and find the fastest way to.

  Usage: hydraspeed [train] [GROUP=OPTION ...] [KEY=VALUE ...] [FLAG ...]
         hydraspeed report DIR        write DIR/report.html
         hydraspeed export DIR OUT    write the newest weights to OUT/model.safetensors
         hydraspeed convert FILE      print a DeepSpeed config as an experiment overlay
         hydraspeed dashboard         create the W&B workspace

  Examples
    hydraspeed train comm=fp16
    hydraspeed train task=word2vec backward=retain_graph
    hydraspeed train task.path=book.txt trainer.steps=2000 batch.size=64
    hydraspeed train --multirun autotune=grid
    hydraspeed train launch=slurm launch.nodes=2 launch.ranks_per_node=8
    hydraspeed train --config-dir my_conf task=my_task

  Groups
  $APP_CONFIG_GROUPS
  Common keys
    batch.size, batch.mbs, batch.gas    samples in a step, samples in a pass, passes in a step
    trainer.steps, optim.lr, seed       the experiment
    zero.stage, precision               sharding, and the compute type
    launch.ranks_per_node               how many ranks
    output_dir                          where results go; the same folder again resumes the run

  Flags
    --cfg job           print every key with its value, and stop
    --multirun, -m      run each combination of values such as optim.lr=1e-3,3e-4
    --config-dir DIR    add your own options to the groups
    --version           print the version
    --hydra-help        Hydra's other flags, and shell completion
