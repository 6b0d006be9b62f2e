# The least product of confidences that a match must have. The default is 0.05.
runs:
  full: {seeds: 3}
  every-match:
    train: {pipeline.model.objective.match-threshold: 0}
  threshold-0.3:
    train: {pipeline.model.objective.match-threshold: 0.3}
  threshold-0.7:
    train: {pipeline.model.objective.match-threshold: 0.7}
