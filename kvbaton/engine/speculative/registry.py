"""Lists the drafters by their names in `--speculative-algorithm`.

Each is given as `module:class`, so that reading the flags imports no drafter, and so no torch.
"""

DRAFTERS = {
    "dspark": "kvbaton.engine.speculative.dspark:DsparkDrafter",
    "mtp": "kvbaton.engine.speculative.mtp:MtpDrafter",
    "ngram": "kvbaton.engine.speculative.ngram:NgramDrafter",
    "standalone": "kvbaton.engine.speculative.standalone:StandaloneDrafter",
}
# These draft with a checkpoint's own layers. A refusal names those layers so.
DRAFT_LAYERS = {"dspark": "DSpark layers", "mtp": "MTP layer"}
