# The paper's SAEs, for 16 GPUs: two split the latents, and eight such pairs split the batch.
model: meta-llama/Llama-2-7b-hf
data: [monology/pile-uncopyrighted]  # the paper used the whole Pile
latents: 512000
k: 32
context: 64
batch_size: 131072
tokens: 2000000000
lr: 1.24e-4
dead_after: 10000000
buffer: 16
shards: 2

# One after the other, since each takes 34 GB on every GPU.
stages:
  mlp16:
    command: train sae
    site: blocks.16.hook_mlp_out
  mlp20:
    command: train sae
    site: blocks.20.hook_mlp_out
