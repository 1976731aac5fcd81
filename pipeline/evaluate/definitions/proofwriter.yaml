# ProofWriter (Tafjord, Dalvi and Clark, 2021): open world, the theories with proofs up to depth 5.
task: proofwriter
dataset_path: tasksource/proofwriter
test_split: test
process_docs: !function prompts.open_world_depth_five
output_type: multiple_choice
doc_to_text: "{{theory}}\nQuestion: {{question}} True, False, or Unknown?\nAnswer:"
doc_to_choice: ["True", "False", "Unknown"]
doc_to_target: "{{answer}}"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
  # The Hub's split holds every configuration. Looped snapshots and numbers only the rows that process_docs keeps.
  process_on_fetch: true
