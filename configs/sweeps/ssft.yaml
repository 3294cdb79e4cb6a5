# For `wandb sweep`. Each trial tunes the top of one wide mask, which this makes:
#   tracetune run gemma2-2b
#   tracetune analyze mask --config gemma2-2b --heads 64 --mlps 2 --out runs/wide-mask
method: grid
metric:
  name: eval/id_accuracy  # on training questions that are held out, not on the test split
  goal: maximize
parameters:
  heads:
    values: [8, 16, 32, 64]
  mlps:
    values: [0, 1, 2]
  lr:
    values: [2.0e-5, 5.0e-5, 1.0e-4]
command:
  - ${env}
  - tracetune
  - train
  - ssft
  - --config=gemma2-2b
  - --mask=runs/wide-mask/mask.json
  - --validation=0.1
  - --monitor_limit=256
  - --out=runs/sweep
  - ${args}
