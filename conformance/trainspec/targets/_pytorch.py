"""What the built-in adapters on PyTorch have in common."""

from trainspec import pytorch

FEATURES = pytorch.FEATURES | {
    *("data", "shuffle", "drop_last", "accumulate", "augment", "step_limit", "replicas", "clip_global_norm"),
    *("mixed_bfloat16", "resume", "save_by_epoch", "resume_other_optimizer", "reordered"),
}
# That of a loop which divides each loss by the number of accumulation steps, under DDP and DistributedSampler.
DIALECT = {
    **pytorch.DIALECT,
    "window_weighting": "equal",
    "short_window": "full_size",
    "replica_weighting": "equal",
    "uneven_shards": "padded",
}
