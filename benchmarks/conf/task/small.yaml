_target_: benchmarks.tasks.Small
