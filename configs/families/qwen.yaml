# The paper's Qwen-style recipe. Every key left out has its default, which is the paper's too.
model: {family: qwen, layout: 28x1}
data: {path: data/fineweb-edu-qwen, recipe: data/fineweb-edu-qwen}
train: {tokens: 12e9, milestones: [stable]}
optim: {lr: 1.801e-3, final_lr: 0.1}
