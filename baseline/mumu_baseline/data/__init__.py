"""From splits to batches: the index, the sampler, transforms, targets and the feature cache."""
