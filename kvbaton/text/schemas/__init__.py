"""What the parser and the grammars need to know about clients' JSON schemas, which may be any JSON at all."""
