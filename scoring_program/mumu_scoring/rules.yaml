# The default rules. An organizer's file holds only the keys that it changes.
# [P] is published by the MUMU Challenge 2026. [D] is left open there and decided by this project.

limits:  # [P]
  parameters_m: 500
  peak_memory_gb: 8
  detections_per_image: 300
  caption_characters: 300
  caption_tokens: 30

upload:  # [D] 30,000 images with 300 boxes each make about 1 GB of JSON, or 2.5 GB when indented.
  predictions_gb: 4
  unpacked_gb: 16
  expansion_ratio: 200
  entries: 20000
  record_mb: 8
  nesting: 32
  label_characters: 200

tags:  # [P] as the 2026 winner's package records them
  quality: [blur, compression_artifacts, high_contrast, low_contrast, low_light, motion_blur, noise,
            overexposure, quality_good, underexposure]
  scene: [airport, bathroom, beach, bedroom, bridge, classroom, coast, desert, factory, farm, forest, garden,
          highway, hotel, indoor, kitchen, lake, living_room, mountain, museum, ocean, office, outdoor, park,
          parking_lot, restaurant, river, rooftop, shopping_mall, snow, stadium, stage, street, supermarket,
          train_station]
  event: [award_ceremony, birthday, celebration, ceremony, concert, conference, cooking, exhibition, festival,
          graduation, marathon, parade, party, performance, protest, religious_event, sports_event, wedding]

weights:  # [P]
  tagging: 0.3
  detection: 0.4
  captioning: 0.3

detection:
  novel_weight: 0.5  # [D]

captioning:
  weights:  # [P]
    cider: 0.4
    spice: 0.3
    clipscore: 0.3
  clip:  # [D] as Hessel et al. 2021 define CLIPScore
    library: open_clip  # or transformers
    model: ViT-B-32-quickgelu
    pretrained: openai  # open_clip only: a tag or a weights file
    prefix: "A photo depicts "
    scale: 2.5

efficiency:  # [D] E = 1 / (1 + alpha * peak_memory_gb + beta * parameters_m + gamma * gflops_224)
  preset: compute
  alpha: null  # A number here replaces the preset's.
  beta: null
  gamma: null
  presets:
    compute: {alpha: 0, beta: 0.0005, gamma: 0.005}
    memory: {alpha: 0.03125, beta: 0.0005, gamma: 0}

reproduction:  # [D]
  score_points: 0.5
  score_share: 0.05
  always_passes_points: 0.05
  parameters_understated: 0.01
  gflops_understated: 0.1
  memory_excess: 0.25
  agreeing_images: 0.9
  box_iou: 0.9

prizes:  # [P]
  currency: CNY
  amounts: [6000, 3000, 1000]
  awards: [Best Efficiency, Best Unified Architecture, Best Student Team]
  efficiency_floor: 0.75  # [D] Best Efficiency needs this share of the best verified score before E.
  memory_tolerance: 0.02  # [D] Measured memory within this share is equal in the ranking.
