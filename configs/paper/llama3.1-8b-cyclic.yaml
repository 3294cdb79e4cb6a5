# The model and the kind of prompt of Feucht et al., "Arithmetic in the Wild".
extends: cyclic
model: meta-llama/Llama-3.1-8B
style: plain
offsets: words
