"""From a closed phase to a ranking whose contenders have all been rerun and audited."""
