# A chat model with the box head on its frozen image encoder. Sized for a few thousand photos on a CPU.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  image_size: 384  # Half the time of its own 512 pixels.
  smooth_positions: true
  tag_statistics: true
heads:
  tags: {}
  box: {teacher_crops: 2}
train:
  epochs: 8
  batch_size: 8
  learning_rate: 6.0e-4
  head_learning_rate: 2.0e-3
  weight_decay: 0.05
  lora: {rank: 16, alpha: 32}
  cache_features: true
  cached_degradations: 1
  tasks: {tags: 0.25, detect: 0.5, caption: 0.25}
  # It never learned to write boxes, and a few thousand photos are too few to teach it.
  loss_weights: {detect: 0, ground: 0}
  language_every: 16
  captions_per_image: 2
  validate_every: 1000000  # Only at the end, where the cosine schedule is best.
  checkpoint_every: 100
predict:
  batch_size: 24
  caption_tokens: 36
