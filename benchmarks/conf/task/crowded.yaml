_target_: benchmarks.tasks.Crowded
