# Scores in %, by executed depth. They come from an account of the paper, not from its own text: check one before
# citing it. A model has the family's widths and the keys given here.
source: Zhuang, Wang, Razzak and Liu, "What Makes Recurrence Effective in Looped Language Models?", arXiv:2609.36636v1
seq_len: 2048
recipes:
  llama: {tokens: 20.15e9, lr: 1.338e-3}
  qwen: {tokens: 12.00e9, lr: 1.801e-3}
arms:
  - model: {family: llama, layout: 20x1}
    scores: {20: {reasoning: 30.25}}
  - model: {family: llama, layout: 4x5}
    scores:
      20: {overall: 37.87, knowledge: 62.80, reasoning: 28.52}
      40: {overall: 37.11, knowledge: 52.11, reasoning: 31.49}
  - model: {family: llama, layout: 5x4}
    scores: {30: {reasoning: 31.88}}
  - model: {family: qwen, layout: 4x7}
    scores: {84: {overall: 35.60, knowledge: 52.29, reasoning: 29.34}}
  - model: {family: qwen, layout: 4x7, initial: dense}
    scores:
      28: {knowledge: 58.77}
      84: {overall: 29.88, knowledge: 32.28, reasoning: 28.98}
  - model: {family: qwen, layout: 4x7, initial: channel}
    scores: {56: {overall: 36.67}}
  - model: {family: qwen, layout: 4x7, history: dense, history_window: 1}
    scores: {84: {overall: 37.15, knowledge: 54.16, reasoning: 30.77}}
  - model: {family: qwen, layout: 4x7, history: dense, history_window: 4}
    scores: {84: {overall: 30.38, knowledge: 32.73, reasoning: 29.50}}
  - model: {family: qwen, layout: 4x7, history: scalar, history_window: 4}
    scores: {84: {overall: 37.24, knowledge: 59.18, reasoning: 29.01}}
  - model: {family: qwen, layout: 4x7, history: channel, history_window: 2}
    scores:
      56: {overall: 36.77}
      84: {overall: 36.14, knowledge: 53.86, reasoning: 29.49}
  - model: {family: qwen, layout: 4x7, time: loop_gate}
    scores: {28: {overall: 36.68}}
  - model: {family: qwen, layout: 4x7, initial: channel, time: loop_gate}
    scores: {28: {overall: 35.99}, 84: {overall: 36.33}}
  - model: {family: qwen, layout: 4x7, initial: channel, history: channel, history_window: 2}
    scores: {56: {overall: 37.74}, 84: {overall: 36.91}}
  - model: {family: qwen, layout: 4x7, history: channel, history_window: 2, time: loop_gate}
    scores: {56: {overall: 37.49}, 84: {overall: 37.30, knowledge: 56.32}}
  - model: {family: qwen, layout: 14x2, time: loop_gate}
    scores: {56: {reasoning: 29.22}}
  - model: {family: qwen, layout: 14x2, time: adaln}
    scores: {56: {reasoning: 29.36}}
  - model: {family: qwen, layout: 7x4}
    scores: {56: {overall: 36.59, knowledge: 60.33, reasoning: 27.68}}
  - model: {family: qwen, layout: 7x4, time: loop_gate}
    scores: {56: {overall: 36.91, knowledge: 59.24, reasoning: 28.54}}
  - model: {family: qwen, layout: 7x4, time: branch_gate}
    scores: {56: {overall: 38.46, knowledge: 58.67, reasoning: 30.88}}
  - model: {family: qwen, layout: 7x4, time: adaln}
    scores: {56: {overall: 38.01, knowledge: 61.72, reasoning: 29.12}}
