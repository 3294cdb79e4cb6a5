# The post's model and prompts. transformers' own implementation runs, and no remote code.
extends: cyclic
model: microsoft/Phi-mini-MoE-instruct
style: chat
offsets: digits
