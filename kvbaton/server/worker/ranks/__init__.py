"""A worker as a group of processes, one for each tensor-parallel rank.

Rank 0, the leader, makes every decision. The followers have the same pages in the same places, and do as it says.
Any rank's failure ends them all.
"""
