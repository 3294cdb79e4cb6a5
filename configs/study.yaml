# SSFT against full fine-tuning, LoRA and random masks, over seeds. It needs a `model` and `data`.
hold_out: 0.2

stages:
  mask:
    command: analyze mask
    limit: 1000
  study:
    command: train study
    mask: stage:mask/mask.json
