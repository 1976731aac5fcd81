"""A study's results as figures, tables and one page, from files alone. `pipeline.study.report` writes them."""
