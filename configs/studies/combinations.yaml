# Do initial-state, history and time conditioning add up? All maps are channel-wise, and the history has two lags.
base: qwen/4x7
arms:
  - grid: # each part alone, and every pair
      model.initial: [none, channel]
      model.history: [none, channel]
  - grid:
      model.time: [loop_gate, branch_gate]
      model.initial: [none, channel]
  - grid: # H+LG, H+BG, and the four I+H+T variants (assumed)
      model.history: [channel]
      model.initial: [none, channel, residual_channel]
      model.time: [loop_gate, branch_gate]
