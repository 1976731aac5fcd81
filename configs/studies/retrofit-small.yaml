# The study `retrofit`, sized for an hour on two CPU cores, on your own text in corpus/. docs/import.md has the results.
extends: retrofit.yaml
base:
  data:
    path: data/retrofit-small
    recipe: {extends: null, tokens: null, input: corpus, tokenizer: models/retrofit/parent, seq_len: 256, val_fraction: 0.01}
  train: {flops: 3.13e13, global_batch: 4, zero_stage: 0, validate_every: 1000, validate_sequences: 4, keep_checkpoints: 1}
  optim: {lr: 1e-4}
seeds: [42]
evaluate: {tasks: none, sequences: 96, loops: "1-4,6"}
