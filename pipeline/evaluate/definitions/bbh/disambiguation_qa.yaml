include: ../bbh_template
task: bbh_mc_disambiguation_qa
dataset_name: disambiguation_qa
