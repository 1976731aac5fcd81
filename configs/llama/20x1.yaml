# NonLoop: the reference at the training depth of 4x5.
extends: families/llama
model: {layout: 20x1}
