# Does telling the core which loop it is in help? Each layout is compared with its own unconditioned arm.
base: families/qwen
arms:
  - model.layout: 28x1
  - grid:
      model.layout: [2x14, 4x7, 7x4, 14x2]
      model.time: [none, loop_gate, branch_gate, adaln]
