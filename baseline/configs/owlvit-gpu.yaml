# owlvit for a GPU and much data: LoRA in the tower, with crops, flips and fresh degradations at every step.
extends: owlvit
model:
  decoder: {vocabulary: 6000, width: 256, layers: 4}
train:
  epochs: 3
  batch_size: 16
  accumulation: 2
  learning_rate: 1.0e-4
  head_learning_rate: 1.0e-3
  freeze_image_encoder: false
  lora: {rank: 16, alpha: 32}
  cache_features: false
  cached_degradations: 2
  smallest_crop: 0.5
  validate_every: 2000
  checkpoint_every: 200
