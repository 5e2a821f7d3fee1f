# A small image encoder with a caption decoder from scratch. Sized for a few thousand photos on a CPU.
model:
  name: facebook/dinov2-small
  image_size: 448
  decoder: {vocabulary: 2000, width: 192, layers: 3}
heads:
  tags: {}
  box: {teacher_crops: 2}
train:
  epochs: 8
  batch_size: 16
  head_learning_rate: 2.0e-3
  weight_decay: 0.05
  cache_features: true
  cached_degradations: 1
  tasks: {tags: 0.25, detect: 0.5, caption: 0.25}
  loss_weights: {detect: 0, ground: 0}  # Its decoder only writes captions.
  captions_per_image: 5
  validate_every: 300
  checkpoint_every: 100
predict:
  batch_size: 16
  caption_tokens: 32
  no_repeat_ngram: 2
