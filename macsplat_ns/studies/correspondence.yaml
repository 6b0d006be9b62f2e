# The auxiliary loss on the fused descriptors, which the paper leaves off. It needs data with depth.
seeds: 3
runs:
  full:
  with-correspondence-loss:
    seeds: 1
    train: {pipeline.model.objective.correspondence-weight: 0.01}
