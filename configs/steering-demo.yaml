# Find the MLP, train a small SAE on it, and steer the failures. For two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: countries
max_new_tokens: 48

stages:
  mask:
    command: analyze mask
    limit: 48
  sae:
    command: train sae
    mask: stage:mask/mask.json
    data: [countries, animals, elements]  # the text of their training questions
    latents: 2304
    k: 16
    tokens: 20480
    passes: 40
    batch_size: 1024
    held_out: 16
    lr: 3e-3
    schedule: linear
  features:
    command: analyze features
    sae: stage:sae/sae
    cases: stage:mask
    text: [countries]
    tokens: 4096
  sweep:
    command: steer sweep
    sae: stage:sae/sae
    mask: stage:mask/mask.json
    limit: 128
    relative: true
    strengths: [0.1, 0.25, 0.5, 1, 2]
