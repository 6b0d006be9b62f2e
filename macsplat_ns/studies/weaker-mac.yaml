# The paper sums MAC's terms over their components. The authors' code averages them, which weighs MAC four times less.
seeds: 3
runs:
  full:
  weaker-mac:
    seeds: 1
    train: {pipeline.model.objective.mac-weight: {times: 0.25}}
  paper-weight: # the same as full for mac-splat, and much stronger for the lite method
    seeds: 1
    train: {pipeline.model.objective.mac-weight: 0.25}
