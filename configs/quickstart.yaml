# The main job at a size for two CPU cores, on the built-in questions.
extends: main
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: countries
ood: [animals, elements]
max_new_tokens: 48
limit: 64

stages:
  heads:
    limit: 48
  train:
    limit: 192
    batch_size: 16
    epochs: 1
    lr: 5e-4  # twelve steps at the paper's rate would change little
    monitor_limit: 16
