"""Schemas that cost llguidance far more than their size suggests."""


def optional_properties(count):
    return {"type": "object", "properties": {f"p{index}": {"type": "integer"} for index in range(count)}}


def reference_chain(length):
    """No definition is deeper than the limit, but each ends in a reference to the next."""
    definitions = {f"d{length}": {"type": "null"}}
    for index in range(length):
        definition = {"$ref": f"#/$defs/d{index + 1}"}
        for _ in range(55):
            definition = {"items": definition}
        definitions[f"d{index}"] = definition
    return {"$ref": "#/$defs/d0", "$defs": definitions}


def slow():
    """Each property in turn is the one that must be there, so the grammar has a million parts."""
    return optional_properties(1000) | {"minProperties": 1, "additionalProperties": False}


def huge():
    """Every way to take one alternative from each list gets its own copy of the long name."""
    lists = [{"anyOf": [{"required": [f"{name}{index}"]} for index in range(60)]} for name in "ab"]
    return {"type": "object", "allOf": [{"required": ["x" * 200_000]}, *lists]}
