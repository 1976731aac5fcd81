# The whole paper: the 70 distinct runs of its studies, once each, and one report with a part for each question.
questions:
  pilot: How do published looped models compare with plain ones, under each optimizer?
  allocation: How should depth be split between layers and loops?
  boundaries-llama: Which layers should stay outside the loop, in Llama?
  boundaries-qwen: Which layers should stay outside the loop, in Qwen?
  initial-state: Does injecting the first state help?
  history: Does injecting earlier states help?
  time: Does telling the core which loop it is in help?
  combinations: Do the kinds of conditioning add up?
