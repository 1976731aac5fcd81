# What is a loop worth against new layers? Four widths, four loop counts and three lengths, for the report's scaling law.
# The rates are untuned guesses, and a badly tuned width bends the law: add tune.optim.lr=[...] for a result to publish.
base:
  extends: families/qwen
  model: {head_dim: 64}
  train: {global_batch: 256, milestones: []}
arms:
  - name: d256
    model: {hidden_size: 256, intermediate_size: 768, num_attention_heads: 4, num_key_value_heads: 2}
    optim.lr: 6e-3
    grid: &loops-and-lengths
      model.layout: [8x1, 2+4x2+2, 2+4x4+2, 2+4x8+2]
      train.tokens: [0.5e9, 1.5e9, 4.5e9]
  - name: d384
    model: {hidden_size: 384, intermediate_size: 1152, num_attention_heads: 6, num_key_value_heads: 3}
    optim.lr: 5e-3
    grid: *loops-and-lengths
  - name: d640
    model: {hidden_size: 640, intermediate_size: 1920, num_attention_heads: 10, num_key_value_heads: 5}
    optim.lr: 4e-3
    grid: *loops-and-lengths
  - name: d1024
    model: {hidden_size: 1024, intermediate_size: 3072, num_attention_heads: 16, num_key_value_heads: 8}
    optim.lr: 3e-3
    grid: *loops-and-lengths
baseline: false
evaluate: {tasks: none}
analyze: false
