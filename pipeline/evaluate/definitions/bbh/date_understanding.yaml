include: ../bbh_template
task: bbh_mc_date_understanding
dataset_name: date_understanding
