# How should 20 executed layers be split between physical depth and loops?
base: families/llama
arms:
  - grid: {model.layout: [20x1, 10x2, 5x4, 4x5, 2x10]}
