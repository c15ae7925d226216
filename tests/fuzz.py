"""The property tests of the parsers, on new random input for ten minutes each. Run by `make soak`.

FUZZ_SECONDS and FUZZ_SEED choose the run.
"""

import os
import random
import time

import pytest

from tests.engine.checkpoint.gguf import test_damage
from tests.server.protocol import test_messages
from tests.text import test_call_grammars, test_chat_parser, test_schema_limits
from tests.transport.storage import test_store

SECONDS, SEED = float(os.environ.get("FUZZ_SECONDS", 600)), os.environ.get("FUZZ_SEED", "0")
PROPERTIES = {
    "messages": test_messages.test_a_damaged_message_is_read_or_refused,
    "stored pages": test_store.test_a_damaged_object_is_its_page_or_a_miss,
    "GGUF headers": test_damage.test_a_damaged_header_is_opened_or_refused,
    "GGUF metadata": test_damage.test_any_value_of_any_key_is_opened_or_refused,
    "schemas": test_schema_limits.test_any_small_json_passes_the_limits_unchanged,
    "tools' schemas": test_call_grammars.test_any_json_as_a_tools_schema_gives_a_grammar_or_a_clear_error,
    "chat answers": test_chat_parser.test_however_a_damaged_answer_is_cut_the_pieces_add_up_to_the_whole,
}


@pytest.mark.timeout(SECONDS + 60)
@pytest.mark.parametrize("name", PROPERTIES)
def test_fuzz(name):
    rng, deadline, num_inputs = random.Random(SEED), time.monotonic() + SECONDS, 0
    while time.monotonic() < deadline:
        num_inputs += PROPERTIES[name].hypothesis.fuzz_one_input(rng.randbytes(2048)) is not None
    print(f"FUZZ {name}: {num_inputs} inputs")
    assert num_inputs > SECONDS
