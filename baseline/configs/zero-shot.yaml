# Florence-2-base as it comes. With no trained head, a tag applies when a long description names it.
extends: florence2-base
model: {tag_statistics: false}
heads: {box: null}
train:
  steps: 0
predict:
  describe_for_cues: true
