"""A client's own grammar, in Lark or GBNF, allows exactly its language."""

import pytest

from kvbaton.text.formats.chat_format import AnswerRules
from kvbaton.text.grammars import grammar_rule
from tests.support.chat_models import allows, model_for

ARITHMETIC = """
    # A comment, and rules whose names Lark would confuse.
    root ::= start "=" Start
    start ::= term ([-+*/] term)*
    term ::= Start | "(" start ")"
    Start ::= [0-9]{1,3}
"""


@pytest.mark.parametrize(
    ("grammar", "inside", "outside"),
    [
        (ARITHMETIC, ["1=2", "(1+23)/(4-(5))=678"], ["1=", "(1=2", "1=2345"]),
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
        ('root ::= "a" "bc" | "ab" "d" |', ["abc", "abd", ""], ["ab"]),
        (r'root ::= "\u00e9a\U0001F600\[\"\\n\n"', ['éa😀["\\n\n'], ["éa"]),
        (r"root ::= [\u0001-\u001f&&~~\-\]/]+", ["\t&~-]/"], ["a"]),
        (r'root ::= "<" . [^"\\]? ">"', ["<\n>", "<aé>"], ['<a">', "<>"]),
        ('start: NUMBER ("," NUMBER)*\n%import common.NUMBER\n%ignore " "', ["1, 2.5"], ["1,"]),
        ('start: "}" %json {"type": "null"} // a comment at the end', ["}null"], ["}"]),
    ],
)
def test_a_grammar_allows_its_language_alone_and_after_reasoning(grammar, inside, outside):
    for reasoning in "", "Let me see.</think>":
        rules = AnswerRules(in_reasoning=bool(reasoning), content_rule=grammar_rule(grammar))
        assert [text for text in inside + outside if allows(model_for("hermes"), rules, reasoning + text)] == inside


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('answer ::= "a"', "no rule named root"),
        ("root ::= missing", "no rule named missing"),
        ('root ::= "a"\nb ::= ("a"', "line 2"),
        ('root ::= "\\', "inside an escape"),
        ("root ::= " + "(" * 5000, "nested too deep"),
        ('root ::= "' + "a" * 300_000 + '"', "at most 262144 bytes"),
    ],
    ids=range(6),
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(ValueError, match=cause):
        grammar_rule(grammar)
