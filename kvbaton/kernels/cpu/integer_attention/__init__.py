"""Selects keys and attends to them in integers, as `kernels/integer_cache.py` defines.

A sum of integers is exact in any order, and the floats around it are added in an order that depends
only on a key's number. So no tile, task or instruction set changes a bit.

A *quad* is four heads or four keys. A vector of scores has a quad of each, with head h's score of
key k in lane `4 * h + k`. Few lanes are then idle, whatever the number of heads.
"""
