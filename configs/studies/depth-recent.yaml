# This year's schemes on the depth study's task, at equal FLOPs and with sampled loops. docs/depth.md has the results.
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
  train:
    flops: 1.3e11 # about 1,200 steps of BaseLoop
    global_batch: 32
    micro_batch: 32
    loop_sampling: uniform
    allow_repeats: true
    zero_stage: 0
    compile: false
    validate_every: 0
  optim: {lr: 3e-3, decay: 0.3}
arms:
  - {name: BaseLoop}
  - {name: Injection, model.initial: channel}
  - {name: Lanes, model.lanes: 2}
  - {name: Experts, model.experts: {count: 8, active: 2}}
  - {name: Dory, model.variant: dory}
  - {name: Depth attention, plugins: [../../examples/depth_attention.py], model.variant: depth_attention}
baseline: BaseLoop
tune: {optim.lr: [3e-4, 1e-3, 3e-3, 9e-3, 2.7e-2]}
seeds: [42, 43, 44]
evaluate: {tasks: none, sequences: 256}
analyze: false
