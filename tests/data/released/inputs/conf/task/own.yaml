_target_: own_task.Regression
batch_norm: false
named: false
