_target_: spirals.Spirals
points: 5000  # training samples
width: 64  # size of the hidden layers
noise: 0.2  # how far a point strays from its arm, in radians
