# FineWeb-Edu for retrofit/smollm2.
dataset: HuggingFaceFW/fineweb-edu
subset: sample-10BT
tokenizer: HuggingFaceTB/SmolLM2-135M
eos_token: <|endoftext|>
out: data/fineweb-edu-smollm2
seq_len: 1024
val_fraction: 0.001
tokens: 2.1e9
