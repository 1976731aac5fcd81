# The pilot: NonLoop, BaseLoop and two published looped models, each under both optimizers.
# A looped arm is compared with the NonLoop of its own optimizer.
base: llama/12x1
arms:
  - grid: {optim.name: [muon, adamw]}
  - {model.layout: 3x4}
  - {model: {variant: loopformer, layout: 3x4}, optim.lr: 1e-3}
  - {model: {variant: huginn, layout: 1+2x5+1}}
  - {baseline: llama-12x1-adamw, optim.name: adamw, model.layout: 3x4}
  - {baseline: llama-12x1-adamw, optim: {name: adamw, lr: 1e-3}, model: {variant: loopformer, layout: 3x4}}
  - {baseline: llama-12x1-adamw, optim.name: adamw, model: {variant: huginn, layout: 1+2x5+1}}
