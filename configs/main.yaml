# The main job. It needs a `model` and `data`, and takes `ood` sets.
hold_out: 0.2  # of a lone file; named sets and folders have their own test split

stages:
  before:
    command: analyze evaluate
  heads:
    command: analyze heads
    limit: 1000
  lens:
    command: analyze lens
    cases: stage:heads
  mask:
    command: analyze mask
    head_scores: stage:heads
    mlp_scores: stage:lens
  train:
    command: train ssft
    mask: stage:mask/mask.json
  after:
    command: analyze evaluate
    adapter: stage:train/adapter
  compare:
    command: analyze compare
    runs: [stage:before, stage:after]
