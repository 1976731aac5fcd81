include: ../bbh_template
task: bbh_mc_movie_recommendation
dataset_name: movie_recommendation
