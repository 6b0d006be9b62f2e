# What MAC and DINO are each worth in training, and whether DINO still matters after optimization.
seeds: 3
runs:
  full:
  without-mac:
    train: {pipeline.model.objective.mac-weight: 0}
  without-fusion:
    train: &no-dino {pipeline.model.network.fusion: false}
  refined:
    evaluate: {refine: 24}
  refined-without-fusion:
    train: *no-dino
    evaluate: {refine: 24}
