# What the reconstruction pipeline adds to the single pass. The trainings are those of `noise`.
runs:
  full:
  refined:
    evaluate: {refine: 24}
  bent-points-without-mac:
    train: &bent {pipeline.model.network.depth-noise: 0.03, pipeline.model.objective.mac-weight: 0}
  bent-points-refined:
    train: *bent
    evaluate: {refine: 24}
