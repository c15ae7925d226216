"""Runs a worker as several processes: one for each tensor-parallel rank, data-parallel group and stage.

Each data-parallel group's leader makes that group's decisions, and is a worker in the eyes of
routers and peers. Its followers have the same pages in the same places, and carry out the same
tasks. Any rank's failure ends them all.
"""
