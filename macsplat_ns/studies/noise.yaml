# Whether MAC helps more when the training cameras, or the two views' points, are wrong.
# MASt3R's points have errors of their own, so for mac-splat depth-noise changes nothing.
runs:
  full: {seeds: 3}
  noisy-poses:
    train: {pipeline.datamanager.pose-noise: 1.0}
  noisy-poses-without-mac:
    train: {pipeline.datamanager.pose-noise: 1.0, pipeline.model.objective.mac-weight: 0}
  bent-points:
    train: {pipeline.model.network.depth-noise: 0.03, pipeline.model.objective.mac-weight: 0.25}
  bent-points-without-mac:
    train: {pipeline.model.network.depth-noise: 0.03, pipeline.model.objective.mac-weight: 0}
