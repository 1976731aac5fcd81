# Which layers should stay outside the loop? Each BaseLoop against CoreLoops of its physical and training depth:
# coda-heavy, as even as can be, and prelude-heavy. The paper does not list its layouts in full, so these are assumed.
base: families/llama
arms:
  - grid: {model.layout: [10x2, 5x4, 4x5]}
  - {baseline: llama-10x2, grid: {model.layout: [0+5x3+5, 2+5x3+3, 5+5x3+0]}}
  - {baseline: llama-5x4, grid: {model.layout: [0+3x6+2, 1+3x6+1, 2+3x6+0]}}
  - {baseline: llama-4x5, grid: {model.layout: [0+2x9+2, 1+2x9+1, 2+2x9+0]}}
  # With one layer outside the loop, no split is even.
  - {model.layout: 2x10, baseline: llama-4x5}
  - {baseline: llama-2x10, grid: {model.layout: [0+1x19+1, 1+1x19+0]}}
