from types import SimpleNamespace

from transformers import AutoTokenizer

from mumu_baseline.families.chat import causal_answer_logits
from mumu_baseline.families.loading import common_facts, grid_facts
from mumu_baseline.families.spec import Base, Family
from mumu_baseline.runtime.backbones.toy import ToyBackbone
from mumu_baseline.runtime.settings import Architecture


class Toy(Family):
    def recognise(self, config):
        return config.get("is_toy", False)

    def load(self, checkpoint, model, prepared):
        network = ToyBackbone.load_network(checkpoint.config_file.parent)
        pixels = SimpleNamespace(image_mean=[0.5] * 3, image_std=[0.5] * 3, resample=2)
        facts = common_facts(pixels, model, own_size=64, step=16)
        facts |= grid_facts(network, network.patches, facts["image_size"])
        architecture = Architecture(family="toy", feature_width=32, chat_template=("", "", "<s>"), **facts)
        return Base(network, checkpoint.load(AutoTokenizer), architecture)

    def answer_logits(self, backbone, image_tokens, examples):
        return causal_answer_logits(backbone, image_tokens, examples)


FAMILY = Toy()
