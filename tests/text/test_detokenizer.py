"""Detokenising and stop strings, against the tokenizers library."""

from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from kvbaton.text.detokenizer import Detokenizer
from kvbaton.text.stop_strings import StopStrings
from kvbaton.text.tokenizer import ModelTokenizer

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
WORDS = ["a", "b", "ab", "\u2581", "\u2581a", "\u2581ba", "\u2581世"]
TOKENIZER = Tokenizer(
    models.BPE({t: i for i, t in enumerate(WORDS + [f"<0x{b:02X}>" for b in range(256)])}, [], byte_fallback=True)
)
TOKENIZER.decoder = decoders.Sequence(
    [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
)
MODEL = ModelTokenizer(
    {"tokenizer.json": TOKENIZER.to_str().encode()},
    model_name="m",
    model_type="deepseek_v32",
    vocab_size=263,
    eos_token_ids=(),
)
characters = st.sampled_from("é界🙂").map(lambda char: [len(WORDS) + byte for byte in char.encode()])
texts = st.lists(st.integers(0, len(WORDS) - 1).map(lambda token: [token]) | characters, min_size=1).map(
    lambda runs: [t for run in runs for t in run]
)


@seeded
@given(texts, st.lists(st.text("ab 界", min_size=1, max_size=4), max_size=3))
def test_a_stream_is_the_decoded_text_up_to_the_first_stop(tokens, stops):
    stream, stopper, out = Detokenizer(MODEL, continues_text=False), StopStrings(stops), ""
    for count, token in enumerate(tokens, 1):
        out += stopper.add(stream.add(token, last=count == len(tokens)))
        text = TOKENIZER.decode(tokens[:count])
        if stopper.matched:
            assert text.startswith(out + stopper.matched)
            break
    assert out + stopper.flush() == text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
    assert bool(stopper.matched) == any(stop in TOKENIZER.decode(tokens) for stop in stops)
