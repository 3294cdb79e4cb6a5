# The main job for a single GPU.
extends: main
model: google/gemma-2-2b
data: strategyqa
ood: [commonsenseqa, socialiqa, winogrande]
gradient_checkpointing: true
