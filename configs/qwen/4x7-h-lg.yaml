# The paper's pick: channel-wise history over two lags, with loop gating.
extends: qwen/4x7
model: {history: channel, history_window: 2, time: loop_gate}
