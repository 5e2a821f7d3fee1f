# A chat model, which has to learn boxes from nothing. Sized for a few hundred photos on a CPU.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  image_size: 384  # Half the time of its own 512 pixels.
  location_bins: 100
train:
  steps: 180
  batch_size: 16
  learning_rate: 6.0e-4
  head_learning_rate: 2.0e-3
  lora: {rank: 16, alpha: 32}
  cache_features: true
  cached_degradations: 1
  tasks: {tags: 0.75, detect: 0.125, caption: 0.125}
  degrade_share: 0.6
  max_boxes: 8
  location_spread: 0.02
  validate_every: 90
  checkpoint_every: 20
predict:
  batch_size: 24
  box_tokens: 48
  caption_tokens: 36
