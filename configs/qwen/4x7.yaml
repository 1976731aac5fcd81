# BaseLoop: 4 shared layers, run 7 times.
extends: families/qwen
model: {layout: 4x7}
