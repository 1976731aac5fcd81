# BaseLoop: 4 shared layers, run 5 times.
extends: families/llama
model: {layout: 4x5}
