"""A worker as several processes: one for each tensor-parallel rank, of each group, in each pipeline stage.

Each group's leader makes that group's decisions, and is a worker in the eyes of routers and peers. Its followers have
the same pages in the same places, and do as it says. Any rank's failure ends them all.
"""
