include: ../bbh_template
task: bbh_mc_penguins_in_a_table
dataset_name: penguins_in_a_table
