# torch's SGD. Its other arguments are keys too, as in optim.dampening=0.1
_target_: torch.optim.SGD
lr: ${hydraspeed.default:0.1}  # the peak learning rate; unless given, 2e-5 for pretrained weights and 2e-4 with LoRA
momentum: 0.0  # 0: plain gradient descent
nesterov: false  # needs momentum
weight_decay: 0.0  # pull towards zero
