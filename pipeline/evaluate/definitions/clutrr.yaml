# CLUTRR (Sinha et al., 2019): the test set of gen_train234_test2to10, with chains of 2 to 10 relations.
task: clutrr
dataset_path: kendrivp/CLUTRR_v1_extracted
dataset_kwargs:
  data_files:
    test: gen_train234_test2to10/CLUTRR_v1_gen_train234_test2to10_test.json
test_split: test
output_type: multiple_choice
doc_to_text: !function prompts.kinship_question
# The 18 relations that occur as answers.
doc_to_choice:
  [
    aunt, brother, daughter, daughter-in-law, father, father-in-law, granddaughter, grandfather, grandmother,
    grandson, mother, mother-in-law, nephew, niece, sister, son, son-in-law, uncle,
  ]
doc_to_target: target_text
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
