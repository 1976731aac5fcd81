include: ../bbh_template
task: bbh_mc_logical_deduction_seven_objects
dataset_name: logical_deduction_seven_objects
