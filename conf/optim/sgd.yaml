# Add any other argument of the class with a plus: +optim.dampening=0.1
_target_: torch.optim.SGD
lr: 0.1  # the peak learning rate
momentum: 0.0  # 0: plain gradient descent
nesterov: false  # needs momentum
weight_decay: 0.0  # pull towards zero
