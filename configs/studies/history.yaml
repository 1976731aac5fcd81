# Does injecting earlier states help, with which map and over how many lags?
base: qwen/4x7
arms:
  - {}
  - grid:
      model.history: [scalar, channel, dense]
      model.history_window: [1, 2, 4]
