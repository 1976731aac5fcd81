# NonLoop: the reference at the training depth of 4x7.
extends: families/qwen
model: {layout: 28x1}
