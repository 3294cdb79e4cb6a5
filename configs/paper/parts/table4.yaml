# The base model, full fine-tuning and SSFT, side by side.
extends: main
gradient_checkpointing: true

stages:
  sft:
    command: train ssft
    method: sft
  after_sft:
    command: analyze evaluate
    adapter: stage:sft/adapter
  compare:
    runs: [stage:before, stage:after_sft, stage:after]
