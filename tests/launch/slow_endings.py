"""A task whose saves, in a job's first allocation, count as taking most of it, and whose W&B run never finishes."""

import os
import time

from hydraspeed.launch.slurm import time_limit
from tests.toy import Toy


class SlowEndings(Toy):
    def build_model(self):
        if not int(os.environ.get("SLURM_RESTART_COUNT", 0)) and "SLURM_JOB_ID" in os.environ:
            import wandb

            time_limit._SAVES = 10**6
            wandb.Run.finish = lambda *_, **__: time.sleep(600)
        return super().build_model()
