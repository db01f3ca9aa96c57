# Add any other argument of the class with a plus: +optim.lr_decay=0.01
_target_: torch.optim.Adagrad
lr: 0.03  # the peak learning rate
eps: 1.0e-10  # added to the denominator
weight_decay: 0.0  # pull towards zero
