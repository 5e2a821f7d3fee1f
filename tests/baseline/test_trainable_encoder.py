"""An image encoder that learns: batch norm, layer-wise learning-rate decay, and EMA."""

import pytest
import torch

from mumu_baseline import train
from mumu_baseline.building import make_trainable
from mumu_baseline.runtime.models.features import block_names
from mumu_baseline.training.optimizer import make_optimizer
from mumu_baseline.training.trainer import Trainer
from mumu_scoring.common.project_files import cache_folder
from tests.baseline.helpers import (
    UNVALIDATED,
    best_weights,
    largest_difference,
    mobile_config,
    save_tiny_encoder,
    stop_after,
    untrained_model,
)

pytestmark = pytest.mark.slow

UNFROZEN = ("train.freeze_image_encoder=false", "train.lora.rank=0", "model.image_size=64", UNVALIDATED)


def test_batch_norm_learns_without_the_cache_and_resumes_exactly(train_split, tmp_path, monkeypatch, log):
    monkeypatch.setenv("MUMU_CACHE", str(tmp_path / "cache"))
    changes = ("train.cache_features=true", "train.cached_degradations=2", "train.checkpoint_every=2")
    changes += ("train.ema_decay=0.9", "train.layer_decay=0.5", "train.learning_rate=0.01")
    config = mobile_config(save_tiny_encoder(tmp_path / "encoder", "resnet"), *UNFROZEN, *changes)
    weights = best_weights(train(config, train_split, tmp_path / "unbroken").folder)
    assert "The feature cache is off" in log.text and not (cache_folder() / "features").exists()
    for name, before in untrained_model(config).network.vision.state_dict().items():
        after = weights[f"vision/model/{name}"]
        assert after == 6 if name.endswith("num_batches_tracked") else not after.equal(before), name
    assert weights["box_head/input_mean"].any() and (weights["box_head/input_std"] != 1).all()

    with pytest.raises(KeyboardInterrupt):
        train(config, train_split, tmp_path / "stopped", progress=stop_after(4))
    resumed = train(config, train_split, tmp_path / "stopped")
    assert "after step 2" in log.text and largest_difference(best_weights(resumed.folder), weights) == 0


def test_the_checkpoint_holds_the_average_and_training_goes_on_without_it(train_split, tmp_path, monkeypatch):
    history, step = [], Trainer.step

    def recording(trainer, *arguments):
        totals = step(trainer, *arguments)
        history.append(trainer.model.tag_head.classify[1].bias.detach().cpu().clone())
        return totals

    monkeypatch.setattr(Trainer, "step", recording)
    encoder = save_tiny_encoder(tmp_path / "encoder", "vit")
    for decay in (0, 0.3):
        config = mobile_config(encoder, *UNFROZEN, f"train.ema_decay={decay}", "train.validate_every=3")
        run = train(config, train_split, tmp_path / str(decay))
    assert torch.equal(torch.stack(history[:6]), torch.stack(history[6:]))
    average = history[0]
    for bias in history[1:6]:
        average = 0.3 * average + 0.7 * bias
    torch.testing.assert_close(
        best_weights(run.folder)["tag_head/classify.1.bias"], average, atol=1e-7, rtol=0
    )


@pytest.mark.parametrize("rank", [0, 2])
def test_each_earlier_block_learns_more_slowly(tmp_path, rank):
    changes = "train.layer_decay=0.5", "train.learning_rate=0.1", f"train.lora.rank={rank}"
    config = mobile_config(save_tiny_encoder(tmp_path, "vit"), *UNFROZEN, *changes)
    make_trainable(model := untrained_model(config), config.train)
    rates = {
        p: group["peak_lr"]
        for group in make_optimizer(model, config.train).param_groups
        for p in group["params"]
    }

    def rates_of(module):
        return {rates[parameter] for parameter in module.parameters() if parameter.requires_grad}

    vision = model.network.vision
    blocks = [vision.get_submodule(name) for name in block_names(vision)]
    assert list(map(rates_of, blocks)) == [{0.0125}, {0.025}, {0.05}, {0.1}]
    assert rates_of(vision.embeddings) == (set() if rank else {0.00625})
    assert rates_of(model.network.decoder) == rates_of(model.tag_head) == {config.train.head_learning_rate}
