# The weighted losses are added, for one backward pass.
retain_graph: false
