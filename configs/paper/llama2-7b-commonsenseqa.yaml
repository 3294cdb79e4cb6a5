extends: parts/commonsenseqa.yaml
model: meta-llama/Llama-2-7b-hf
