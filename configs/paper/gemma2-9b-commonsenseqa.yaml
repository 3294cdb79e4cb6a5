extends: parts/commonsenseqa.yaml
model: google/gemma-2-9b
