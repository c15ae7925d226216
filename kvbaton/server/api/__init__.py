"""The HTTP interface. A dialect's folder turns bodies into a `GenerationRequest`, and deltas into its own JSON."""
