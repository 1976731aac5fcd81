# The NonLoop of the paper's pilot, which has a recipe of its own.
extends: families/llama
model: {layout: 12x1}
train: {tokens: 15.2e9}
optim: {lr: 1.573e-3}
