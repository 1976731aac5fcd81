# The pilot: NonLoop, BaseLoop and two published looped models, each under both optimizers.
base: llama/12x1
arms:
  - grid: {optim.name: [muon, adamw], model.layout: [12x1, 3x4]}
  - {model: {variant: loopformer, layout: 3x4}, optim.lr: 1e-3, grid: {optim.name: [muon, adamw]}}
  - {model: {variant: huginn, layout: 1+2x5+1}, grid: {optim.name: [muon, adamw]}}
