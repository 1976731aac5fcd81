# The page explains each term under every figure and table whose words `matches` finds, and all of them at its end.
K:
  matches: '\b[23]?K\b'
  means: The loop count that an arm was trained with. K/2 (rounded up), 2K and 3K are multiples of each arm's own. Where
    one was not evaluated, or the baseline has no equal depth, the nearest stands in and is named.
r:
  matches: '\br\b|\bLoops\b'
  means: The loop count that a model is run with.
Executed depth:
  matches: '[Ee]xecuted depth|\bDepth\b'
  means: How many layers a token passes through, counting a shared layer each time that it runs.
Arm, baseline:
  matches: '[Bb]aseline'
  means: An arm is one model of the study, trained once for each seed. Its baseline is the arm that it is compared with.
Control, untouched parent:
  matches: '[Cc]ontrol|[Uu]ntouched parent'
  means: The parent is the pretrained model that the arms start from. A control is the parent after further training,
    without loops. Training alone may improve a model, so only a gain over the control is a gain from loops.
Layout:
  matches: '\b\d+x\d+'
  means: 4x7 is 4 shared layers run 7 times. 1+2x7+1 has one more layer before the loop, and one after it.
NonLoop, BaseLoop, CoreLoop:
  matches: '(Non|Base|Core)Loop'
  means: A NonLoop shares no layers. A BaseLoop loops all of its layers, and a CoreLoop only the middle ones.
I, H, LG, BG, AdaLN:
  matches: '\b(H\+\w+|I\+\w+|LG|BG|AdaLN)\b|-(i|h|lg|bg|adaln)\b|Conditioning'
  means: Kinds of conditioning. I feeds the first state into every loop, and H the last few states. LG (loop gate), BG
    (branch gate) and AdaLN scale the loop, each branch or each channel by how far the loops have come.
Validation loss:
  matches: '[Vv]alidation loss|nats'
  means: The cross-entropy of the next token on held-out text, in nats (natural logarithms). Lower is better.
Overall, Knowledge, Reasoning:
  matches: 'Overall|Knowledge|Reasoning'
  means: Mean accuracies in %. Knowledge is that of SciQ, ARC-Easy and PIQA, Reasoning that of the other eight tasks, and
    Overall that of all eleven. Their differences are in points.
Chance:
  matches: '^(Overall|Knowledge|Reasoning|Each task) against'
  means: The accuracy of picking an answer at random.
Truncated:
  matches: 'truncated'
  means: The item was longer than the model's context, so its beginning was cut off.
Interval over items or sequences:
  matches: 'over (items|sequences)'
  means: Both arms answer the same items, which are averaged over the seeds and resampled 2,000 times within each task
    (a paired bootstrap). This leaves out the variance between training seeds.
Interval over seeds:
  matches: '(95%|Interval) over seeds'
  means: Student's t over the seeds' scores, where both arms have two or more. Equal seeds are paired. With two seeds it
    is very wide.
Seeds that agree:
  matches: 'Seeds that agree'
  means: Of the seeds that both arms have, those whose own difference has the sign of the mean.
better, worse:
  matches: '(?<!is )\b(better|worse)\b(?! still)|Each verdict here|keeps its corrected'
  means: Neither interval holds zero. With one seed there is only the interval over items, and training again could
    reverse the verdict.
within noise, within seed noise:
  matches: 'within (seed )?noise|Each verdict here'
  means: The interval over items holds zero, or only the one over seeds does. That does not show the arms to be equal.
winner:
  matches: 'winner'
  means: The best arm beats every other by both corrected intervals, which takes two seeds or more. Among arms that do
    not differ, at most one study in twenty names one.
Corrected:
  matches: '[Cc]orrect(ed|ion)'
  means: Among equal arms, one 95% interval in twenty excludes zero by chance. Corrected intervals are wider, so that
    this happens at most once in twenty reports (Bonferroni).
Interaction C, lag:
  matches: '[Ii]nteraction|C is that change'
  means: One block is skipped, and a later block's update changes. The raw response is the norm of that change, and C is
    that over the norm of the update itself. The lag is the number of loops between the two blocks.
Unequal training:
  matches: 'Unequal training'
  means: The arm's training tokens or FLOPs as a multiple of the other's, where they differ by more than 1%. The verdict
    may be due to that.
not pinned down:
  matches: 'not pinned down'
  means: Very different values fit these runs about equally well, so none is given.
