# The field's looped models beside BaseLoop and H+LG. Each trains for the FLOPs of BaseLoop's 12B tokens, so an arm that
# reads out after every loop sees fewer tokens. All share BaseLoop's rate: add tune.optim.lr=[...] for a result to publish.
base:
  extends: qwen/4x7
  train: {flops: 5.13e19}
arms:
  - {name: BaseLoop}
  - {name: H+LG, model: {history: channel, time: loop_gate}}
  - {name: Ouro, model.variant: ouro, train.objective: exit_gate}
  - name: Huginn
    model: {variant: huginn, layout: 1+2x13+1}
    train: {loop_sampling: lognormal_poisson, recompute: loop} # its longest draw is 74 loops
  - {name: Loop norm, model.loop_norm: true}
  - {name: Parcae, model.initial: parcae}
  - {name: Residual scaling, model.residual_scale: inverse_k}
  - {name: Lanes, model.lanes: 2}
  - {name: Experts, model.experts: {count: 8, active: 2}}
  - {name: Dory, model.variant: dory}
  - {name: Depth attention, plugins: [../../examples/depth_attention.py], model.variant: depth_attention}
baseline: BaseLoop
