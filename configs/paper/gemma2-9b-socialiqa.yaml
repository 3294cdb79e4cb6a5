extends: parts/socialiqa.yaml
model: google/gemma-2-9b
