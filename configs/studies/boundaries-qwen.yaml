# Which layers should stay outside the loop? CoreLoops at the physical and training depth of 4x7 (assumed layouts).
base: qwen/4x7
arms:
  - grid: {model.layout: [4x7, 0+2x13+2, 1+2x13+1, 2+2x13+0]}
