# FineWeb-Edu for the qwen family. The base model's tokenizer: the instruct models name another separator.
dataset: HuggingFaceFW/fineweb-edu
subset: sample-350BT
tokenizer: Qwen/Qwen3-0.6B-Base
eos_token: <|endoftext|>
out: data/fineweb-edu-qwen
seq_len: 2048
val_fraction: 0.001
# Training tokens, after validation and tails. A run takes 12.00B, rounded up to whole steps.
tokens: 12.05e9
added_tokens: false # the tokens that only tokenizer_config.json lists are for chat
