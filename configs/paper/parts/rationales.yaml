# For sets without rationales. The model writes its own unless an assistant is named.
stages:
  explain:
    command: train rationales
  train:
    rationales: stage:explain/rationales.jsonl
  sft:
    rationales: stage:explain/rationales.jsonl
