# Do loops add anything to a pretrained model? Each way to loop SmolLM2-135M, beside a control: the parent itself, with
# the same layers training for the same FLOPs. Sized for one GPU; docs/import.md says how to read it.
imports:
  - {source: HuggingFaceTB/SmolLM2-135M, out: models/retrofit/parent}
  - {source: HuggingFaceTB/SmolLM2-135M, out: models/retrofit/lossless, layout: 18+4x3+8, lossless: true}
  - {source: HuggingFaceTB/SmolLM2-135M, out: models/retrofit/cut, layout: 4+8x4+4, core: 18-25}
parent: models/retrofit/parent
base:
  model: # The imports supply these too. They stand here so that `looped plan` needs no download.
    family: llama
    layout: 18+4x3+8
    loop_mix: true
    hidden_size: 576
    intermediate_size: 1536
    num_attention_heads: 9
    num_key_value_heads: 3
    head_dim: 64
    vocab_size: 49152
    tie_word_embeddings: true
  data:
    path: data/retrofit
    recipe: {extends: data/fineweb-edu-smollm2, tokens: 6e8}
  train: {init_from: models/retrofit/lossless, flops: 2e17, global_batch: 64}
  optim: {name: adamw, lr: 3e-4, weight_decay: 0, decay: 0.5}
arms:
  # At one loop, the lossless import is the parent.
  - {name: "Control, core", model.layout: 18+4x1+8, train.trainable: [core.*]}
  - name: Lossless, core
    baseline: Control, core
    train.trainable: [core.*, loop_mix.*]
    optim.groups: [{match: loop_mix.*, lr_scale: 30}]
  - name: Control, adapters
    model: {layout: 18+4x1+8, variant: loop_lora, options: {rank: 64}}
    train.trainable: [variant.*]
    optim.groups: [{match: variant.*, lr_scale: 0.2}] # they write straight into the stream, and the full rate did harm
  - name: Lossless, adapters
    baseline: Control, adapters
    model: {variant: loop_lora, options: {rank: 64}}
    train.trainable: [variant.*, loop_mix.*]
    optim.groups: [{match: variant.*, lr_scale: 0.2}, {match: loop_mix.*, lr_scale: 30}]
  - {name: "Control, all layers", model: {layout: 30x1, loop_mix: false}, train.init_from: models/retrofit/parent}
  - name: Cut, all layers # as retrofit/smollm2, after McLeish et al.
    baseline: Control, all layers
    model: {layout: 4+8x4+4, loop_mix: false, initial: dense_random}
    train: {init_from: models/retrofit/cut, loop_sampling: lognormal_poisson, loop_ramp: 0.25, backprop_loops: 8}
    optim: {name: muon, lr: 1e-3, weight_decay: 0.1, decay: 0.1}
baseline: false
seeds: [42, 43]
analyze: false
