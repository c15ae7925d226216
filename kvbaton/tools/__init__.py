"""Commands around the server: convert, fit, bench, verify and chat. Only the CLI imports them."""
