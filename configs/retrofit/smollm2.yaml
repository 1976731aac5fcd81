# SmolLM2-135M made into a looped model, after the recipe of McLeish et al. (docs/import.md). First run:
#   looped import HuggingFaceTB/SmolLM2-135M models/smollm2 --layout 4+8x4+4 --core 18-25
model: {family: llama, layout: 4+8x4+4, initial: dense_random}
data: {path: data/fineweb-edu-smollm2, recipe: data/fineweb-edu-smollm2}
train:
  init_from: models/smollm2
  tokens: 2e9
  global_batch: 256
  loop_sampling: lognormal_poisson
  loop_ramp: 0.25
  backprop_loops: 8
