# Five arms at a training depth of 16, sized for two CPU cores. docs/small-study.md has the commands and the results.
base:
  model:
    family: qwen
    hidden_size: 64
    intermediate_size: 192
    num_attention_heads: 2
    num_key_value_heads: 1
    head_dim: 32
    vocab_size: 2048
  data:
    path: data/small
    recipe: {input: corpus, tokenizer: data/small-tokenizer.json, seq_len: 128, val_fraction: 0.01}
  train: {steps: 400, global_batch: 32, validate_every: 100, validate_sequences: 16}
  optim: {lr: 6e-3}
arms:
  - {name: BaseLoop, model.layout: 4x4}
  - {name: NonLoop, model.layout: 16x1}
  - {name: CoreLoop, model.layout: 1+2x7+1}
  - {name: Dense I, model: {layout: 4x4, initial: dense}}
  - {name: H+LG, model: {layout: 4x4, history: channel, time: loop_gate}}
seeds: [42, 43]
evaluate: {tasks: none}
analyze: {sequences: 8}
