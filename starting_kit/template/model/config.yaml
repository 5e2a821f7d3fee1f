# The tag that each row of the weights decides, or null for none.
quality_tags: [low_light, overexposure, low_contrast, high_contrast]
