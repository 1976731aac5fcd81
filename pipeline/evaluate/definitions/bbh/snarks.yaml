include: ../bbh_template
task: bbh_mc_snarks
dataset_name: snarks
