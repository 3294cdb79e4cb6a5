extends: parts/strategyqa.yaml
model: google/gemma-2-9b
