# Does injecting the first state at every loop help, and with which map?
base: qwen/4x7
arms:
  - {}
  - grid:
      model.initial: [scalar, channel, residual_channel, dense]
      model.state_noise: [0, 0.03]
