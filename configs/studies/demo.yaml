# `looped demo` runs this, with its own text and tokenizer: three tiny arms of equal training depth.
base:
  model:
    family: qwen
    hidden_size: 64
    intermediate_size: 192
    num_attention_heads: 2
    num_key_value_heads: 1
    head_dim: 32
    vocab_size: 1024
  data:
    path: runs/demo/data
    recipe:
      input: runs/demo/text/python-docs.jsonl
      tokenizer: runs/demo/text/data-tokenizer.json
      seq_len: 128
      val_fraction: 0.05
  train: {steps: 150, global_batch: 8, allow_repeats: true, compile: false, validate_every: 50, validate_sequences: 16}
  optim: {lr: 1e-2, decay: 0.4}
  run: {root: runs/demo}
arms:
  - {name: NonLoop, model.layout: 8x1}
  - {name: BaseLoop, model.layout: 2x4}
  - {name: H+LG, model: {layout: 2x4, history: channel, time: loop_gate}}
evaluate: {tasks: none, sequences: 96}
analyze: {sequences: 8}
