# The paper's Llama-style recipe. Every key left out has its default, which is the paper's too.
model: {family: llama, layout: 20x1}
data: {path: data/fineweb-edu-llama, recipe: data/fineweb-edu-llama}
train: {tokens: 20.15e9, milestones: [stable]}
optim: {lr: 1.338e-3, final_lr: 0.1}
