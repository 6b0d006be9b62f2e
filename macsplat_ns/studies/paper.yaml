# The paper's four tables. Table 2 needs --test DTU, and --renders NAME=FOLDER adds a method that was run elsewhere.
seeds: 3
runs:
  dust3r: {title: DUSt3R (points), only: mac-splat, train: false, evaluate: {point-cloud: dust3r}}
  mast3r: {title: MASt3R (points), only: mac-splat, train: false, evaluate: {point-cloud: mast3r}}
  splatt3r: {title: Splatt3R, only: mac-splat, train: false}
  untrained: {title: Shipped weights, only: mac-splat-lite, train: false}
  full: {title: Ours}
  # The paper scores whole images. The lite method learns from all their pixels as it is.
  unseen-pixels:
    title: Ours, trained on all pixels
    only: mac-splat
    train: {pipeline.model.objective.unseen-pixels: true}
  without-mac:
    title: Ours without MAC
    train: {pipeline.model.objective.mac-weight: 0}
  without-fusion:
    title: Ours without DINO
    train: {pipeline.model.network.fusion: false}
tables:
  New views, by overlap:
    splits: &splits [close, medium, wide, very_wide]
    runs: &methods [dust3r, mast3r, splatt3r, untrained, full, unseen-pixels]
    published: [pixelSplat, Splatt3R, MAC-Splat]
  Zero-shot on DTU:
    splits: [dtu]
    runs: *methods
    published: [pixelSplat, MVSplat, Splatt3R, MAC-Splat]
  Inside the visibility mask:
    splits: *splits
    runs: *methods
    published: [Splatt3R, MAC-Splat]
    in-mask: true
  Ablations:
    splits: *splits
    runs: [without-mac, without-fusion, full]
    published: [without MAC, without DINOv3, MAC-Splat]
    other-methods: false
