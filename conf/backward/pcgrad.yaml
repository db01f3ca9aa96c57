# The losses' gradients are projected apart where they conflict (Yu et al., 2020).
retain_graph: true
combine: pcgrad
