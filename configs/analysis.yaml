# The paper's whole analysis, in one report. It needs a `model` and `data`.
hold_out: 0.2
limit: 200

stages:
  lens:
    command: analyze lens
  heads:
    command: analyze heads
  mask:
    command: analyze mask
    head_scores: stage:heads
    mlp_scores: stage:lens
  knockout:
    command: analyze knockout
    mask: stage:mask/mask.json
  failures:
    command: analyze failures
  backtrace:
    command: analyze backtrace
