# One backward pass for each loss, over a single forward graph.
retain_graph: true
