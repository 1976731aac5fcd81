# Do more loops solve harder items? Five arms on a generated task, sized for two CPU cores. docs/depth.md has the results.
base:
  model:
    family: qwen
    layout: 1x4
    hidden_size: 32
    intermediate_size: 64
    num_attention_heads: 2
    num_key_value_heads: 2
    head_dim: 16
    vocab_size: 11
    rope_theta: 100
    tie_word_embeddings: false
  data:
    path: data/depth
    recipe: {generator: {name: chain, items: 40000}}
  train: {steps: 1200, global_batch: 32, micro_batch: 32, zero_stage: 0, compile: false, validate_every: 300}
  optim: {lr: 3e-3, decay: 0.3}
arms:
  - {name: NonLoop, model.layout: 4x1, tune: {optim.lr: [3e-3, 6e-3, 1.2e-2]}}
  - {name: BaseLoop, tune: {optim.lr: [1.5e-3, 3e-3, 6e-3]}}
  - {name: Injection, model.initial: channel}
  - {name: H+LG, model: {history: channel, time: loop_gate}}
  - {name: Injection + sampled loops, model.initial: channel, train.loop_sampling: uniform}
baseline: BaseLoop
tune: {optim.lr: [7.5e-4, 1.5e-3, 3e-3]}
seeds: [42, 43, 44]
evaluate: {tasks: none, sequences: 256}
analyze: false
