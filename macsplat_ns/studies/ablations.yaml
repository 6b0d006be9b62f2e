# The paper's two ablations, and then MAC without each of its terms.
seeds: 3
runs:
  full:
  without-mac:
    train: {pipeline.model.objective.mac-weight: 0}
  without-fusion:
    train: {pipeline.model.network.fusion: false}
  without-position:
    seeds: 1
    train: {pipeline.model.objective.position-weight: 0}
  without-shape:
    seeds: 1
    train: {pipeline.model.objective.shape-weight: 0}
  without-appearance:
    seeds: 1
    train: {pipeline.model.objective.appearance-weight: 0}
