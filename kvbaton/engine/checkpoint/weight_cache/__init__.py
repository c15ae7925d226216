"""Keeps each CPU rank's packed weights in a file, which every process that needs the same bytes maps.

So a host has one copy of the weights however many workers it runs, and a restart packs nothing.

    folder.py        which files stay, and who may write or remove one. Imports no torch
    keys.py          what names a file: everything that decides its bytes
    packed_file.py   what is in a file
    sharing.py       maps a file, or packs it if no process has
"""
