"""Layers that families share. They are arithmetic on weights that a family has loaded, and know no tensor's name.

They reach torch only through the ops and the tensors that they are given, so importing a family imports no torch.
"""
