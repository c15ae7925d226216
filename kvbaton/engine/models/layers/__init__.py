"""The layers that families share. They compute with loaded weights, and know no tensor's name.

They reach torch only through the ops and the tensors that they are given, so importing a family
imports no torch. In the shapes, a *row* is one token of the batch.
"""
