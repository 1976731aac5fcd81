# FineWeb-Edu for the llama family. The tokenizer is gated: accept its terms on the Hub, then `hf auth login`.
dataset: HuggingFaceFW/fineweb-edu
subset: sample-350BT
tokenizer: meta-llama/Llama-3.1-8B
eos_token: <|end_of_text|>
out: data/fineweb-edu-llama
seq_len: 2048
val_fraction: 0.001
# Training tokens, after validation and tails. A run takes 20.15B, rounded up to whole steps.
tokens: 20.2e9
