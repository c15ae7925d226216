"""Serves HTTP. Imports run down this list:

    app.py, status.py                            assemble the app, and show the deployment
    openai/  anthropic/  responses/  sglang/     the dialects: a schema, a translation, a formatter
    generation/                                  makes a `GenerationRequest`, and yields `Delta`s
    http/                                        carries bodies, errors and events

A dialect turns its body into a completion or a chat request, and deltas into its own JSON. No
dialect imports another.
"""
