"""Random damage to bytes, for property tests."""

from hypothesis import strategies as st

EDITS = st.lists(st.tuples(st.integers(0, 999), st.integers(0, 3), st.binary(max_size=4)), min_size=1, max_size=4)


def edited(content, edits):
    content = bytearray(content)
    for place, num_removed, inserted in edits:
        place %= len(content) + 1
        content[place : place + num_removed] = inserted
    return bytes(content)
