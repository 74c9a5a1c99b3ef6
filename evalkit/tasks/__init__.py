"""A module for each kind of set. study.sets.TASKS names them."""
