import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image

from mumu_scoring import prepare_reference
from mumu_scoring.captions import CaptionedImage, clipscore, prepare_captions, score_captions
from mumu_scoring.captions.clip_models import load_model
from mumu_scoring.captions.watch import Watch
from mumu_scoring.common.errors import MumuError, OrganizerError
from mumu_scoring.common.files import file_digest
from mumu_scoring.rules import rules_with
from tests.captions.support import RULES, KilledError, contents, kill_at
from tests.scoring.samples import box, record, write_split

pytestmark = pytest.mark.slow

NO_SPICE = ("spice",)
SIGLIP = {"library": "transformers", "model": "google/siglip-base-patch16-224", "pretrained": None}
OVER_77_TOKENS = " ".join(["zqxjkvwpf"] * 30)
CAPTIONS = [
    "A dog.",
    "A dog. It runs!",
    "A dog.",
    OVER_77_TOKENS,
    "a cat 😀 sleeps",
    "João &amp; !",
]


def rules_for(**clip):
    return rules_with({"captioning": {"clip": clip}}).captioning


def captioned(paths):
    return [CaptionedImage(str(row), path, ["A photo."]) for row, path in enumerate(paths)]


def score(captions, folder, rules, **options):
    scores = score_captions(dict(enumerate(captions)), folder, rules, skip=NO_SPICE, **options)
    return scores.per_image["clipscore"]


def good_and_bad(example, model, rules, folder):
    images = clipscore.image_embeddings(captioned(example.paths), model, folder / "journal", Watch())
    scores = clipscore.clip_scores(
        example.good + example.bad, images[[0, 1, 0, 1]], model, rules.clip, Watch()
    )
    return scores[:2], scores[2:]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    generator = np.random.default_rng(0)
    for row, mode in enumerate(["RGB", "L", "P", "RGBA", "CMYK", "1"] * 3):
        pixels = generator.integers(256, size=(40 + row, 70, 3), dtype=np.uint8)
        Image.fromarray(pixels).convert(mode).save(folder / f"{row:02}.{'jpg' if mode == 'CMYK' else 'png'}")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """tiny(seed) writes a small open_clip model with random weights, and returns rules that name its file."""
    folder = tmp_path_factory.mktemp("tiny")
    vision = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16}
    config = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": {"width": 32, "heads": 2, "layers": 2}}
    (folder / "tiny.json").write_text(json.dumps({**config, "quick_gelu": True}))
    open_clip.add_model_config(folder / "tiny.json")

    def make(seed, name=None):
        torch.manual_seed(seed)
        path = folder / (name or f"{seed}.pt")
        torch.save(open_clip.create_model("tiny").state_dict(), path)
        return rules_for(model="tiny", pretrained=str(path))

    return make


def test_a_photo_that_is_stored_sideways_is_embedded_upright(paths, tiny, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    with Image.open(paths[0]) as upright:
        upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "sideways.png", exif=exif)
    images = captioned([paths[0], tmp_path / "sideways.png"])
    rows = clipscore.image_embeddings(images, load_model(tiny(0).clip), tmp_path / "journal", Watch())
    np.testing.assert_allclose(rows[0], rows[1], atol=1e-6)
    # An older reference keeps its sideways embedding under the file's digest, and must not lend it.
    assert [image.digest == file_digest(image.path) for image in images] == [True, False]


def test_vit_b_32_from_a_file_equals_plain_open_clip_calls(paths, tmp_path):
    torch.manual_seed(0)
    plain, _, preprocess = open_clip.create_model_and_transforms(RULES.clip.model)
    tokens = open_clip.get_tokenizer(RULES.clip.model)(["A photo depicts " + text for text in CAPTIONS])
    with torch.no_grad():
        images = plain.eval().encode_image(
            torch.stack([preprocess(Image.open(path)) for path in paths[:6]]), True
        )
        # Random towers are unrelated. This turns the texts towards the images, so that no score is cut to 0.
        plain.ln_final.bias += plain.text_projection @ images.mean(dim=0) * 10
        expected = 2.5 * (images * plain.encode_text(tokens, True)).sum(dim=1)
    assert (expected > 0).all() and tokens[3].all()
    torch.save(plain.state_dict(), tmp_path / "weights.pt")

    rules = rules_for(pretrained=str(tmp_path / "weights.pt"))
    model = load_model(rules.clip)
    (tmp_path / "weights.pt").unlink()
    ours = clipscore.image_embeddings(captioned(paths[:6]), model, tmp_path / "journal", Watch())
    assert model.shares_prefixes
    np.testing.assert_allclose(
        clipscore.clip_scores(CAPTIONS, ours, model, rules.clip, Watch()), expected, atol=3e-6
    )
    assert not clipscore.clip_scores(CAPTIONS[:2], -ours[:2], model, rules.clip, Watch()).any()


@pytest.fixture(scope="module")
def openai_clip():
    try:
        return load_model(RULES.clip)
    except OrganizerError as error:
        assert "captioning.clip.pretrained" in str(error)
        pytest.skip("OpenAI's ViT-B/32 cannot be downloaded here")


def test_openais_weights_give_what_plain_open_clip_calls_do(openai_clip, example, tmp_path):
    plain, preprocess = open_clip.create_model_from_pretrained(RULES.clip.model, RULES.clip.pretrained)
    prompts = ["A photo depicts " + text for text in example.good + example.bad]
    with torch.no_grad():
        pixels = torch.stack([preprocess(Image.open(path)) for path in example.paths * 2])
        images = plain.eval().encode_image(pixels, True)
        texts = plain.encode_text(open_clip.get_tokenizer(RULES.clip.model)(prompts), True)
    good, bad = good_and_bad(example, openai_clip, RULES, tmp_path)
    np.testing.assert_allclose([*good, *bad], 2.5 * (images * texts).sum(dim=1), atol=1e-5)
    # What a user of the authors' code reports with Pillow 9.4, which also has libjpeg-turbo.
    assert good.mean() == pytest.approx(0.8611, abs=1e-3)


def test_published_values_with_the_authors_jpeg_decoder(openai_clip, example, tmp_path):
    """The values are those of libjpeg 9, whose colours differ a little from libjpeg-turbo's."""
    djpeg = shutil.which("djpeg")
    banner = djpeg and subprocess.run([djpeg, "-v"], input="", capture_output=True, text=True).stderr
    if not (banner and "DJPEG, version 9" in banner):
        pytest.skip("the djpeg of libjpeg 9 is not installed")
    decoded = [tmp_path / f"{path.stem}.ppm" for path in example.paths]
    for path, copy in zip(example.paths, decoded, strict=True):
        subprocess.run([djpeg, "-outfile", copy, path], check=True)
    good, bad = good_and_bad(
        SimpleNamespace(**vars(example) | {"paths": decoded}), openai_clip, RULES, tmp_path
    )
    assert (good.mean(), bad.mean()) == pytest.approx((0.8584, 0.7153), abs=5e-4)


def test_good_captions_beat_bad_ones_with_real_siglip_weights(example, need, tmp_path):
    rules = rules_for(**SIGLIP)
    try:
        model = load_model(rules.clip)
    except OrganizerError as error:
        need(False, str(error))
    good, bad = good_and_bad(example, model, rules, tmp_path)
    texts = ["A photo depicts " + caption for caption in example.good]
    inputs = model._processor(
        text=texts, images=Image.open(example.paths[0]), padding="max_length", return_tensors="pt"
    )
    plain = model.network(**inputs)
    assert good[0] == pytest.approx(2.5 * float(plain.image_embeds[0] @ plain.text_embeds[0]), abs=1e-5)
    assert (good > bad).all()
    assert (
        model._processor(text=["a </s> dog"], return_tensors="np")
        .input_ids[0]
        .tolist()
        .count(model._processor.tokenizer.eos_token_id)
        == 1
    )
    assert len(clipscore.clip_scores([OVER_77_TOKENS], np.ones((1, 768)), model, rules.clip, Watch())) == 1


def test_a_transformers_clip_folder_needs_no_padding_and_all_its_weights(paths, tmp_path):
    letters = [*map(chr, range(33, 127))]
    symbols = [*letters, *(letter + "</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={symbol: at for at, symbol in enumerate(symbols)}, merges=[])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"bos_token_id": len(symbols) - 2, "eos_token_id": len(symbols) - 1}
    config = transformers.CLIPConfig(
        text_config={**sizes, **ends, "vocab_size": len(symbols)}, vision_config=sizes
    )
    torch.manual_seed(0)
    network = transformers.CLIPModel(config)
    network.save_pretrained(tmp_path)
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer).save_pretrained(tmp_path)

    rules = rules_for(library="transformers", model=str(tmp_path), pretrained=None)
    model = load_model(rules.clip)
    assert clipscore.image_embeddings(captioned(paths[:6]), model, tmp_path / "journal", Watch()).shape == (
        6,
        512,
    )
    for texts in (CAPTIONS[:2], CAPTIONS):
        [(_, fast)], [(_, plain)] = (model.text_batches(texts, plain=plain) for plain in (False, True))
        np.testing.assert_allclose(fast(), plain(), atol=1e-5)

    assert model._processor(text=["a <|endoftext|> b"]).input_ids[0].count(ends["eos_token_id"]) == 1

    weights = {key: value for key, value in network.state_dict().items() if "text_projection" not in key}
    network.save_pretrained(tmp_path, state_dict=weights)
    with pytest.raises(OrganizerError, match="lack 1 weights"):
        load_model(rules.clip)


@pytest.mark.parametrize(
    "token", ["<end_of_text>", "<END_OF_TEXT>", "&lt;end_of_text&gt;", "<start_of_text>"]
)
def test_a_special_token_in_a_caption_stays_text(tiny, token):
    model = load_model(tiny(0).clip)
    [tokens] = model._tokenizer([f"a dog {token} runs"]).tolist()
    assert tokens.count(49406) == tokens.count(49407) == 1
    assert model._tokenizer.decode(tokens).endswith("_ of _ text > runs <end_of_text>")


def test_a_corrected_label_is_all_that_is_prepared_again(spice_engine, tiny, paths, tmp_path, monkeypatch):
    rules = msgspec.structs.replace(rules_with({}), captioning=tiny(0))
    rows = [record(str(row), image=str(paths[row]), captions=[f"A dog and {row} cats."]) for row in range(3)]

    def prepare(name, out="ref"):
        return prepare_reference(write_split(tmp_path / name, records=rows), tmp_path / out, rules=rules)

    prepare("first")
    rows[0]["objects"] = [box("dog", 1, 2, 30, 40)]
    with monkeypatch.context() as patch:
        patch.setattr("mumu_scoring.captions.prepare.load_model", None)
        patch.setattr("subprocess.Popen", None)
        assert len(prepare("box").truth.object_boxes) == 1
    rows[1] |= {"captions": ["A red bus."], "image": str(paths[7])}
    counts = {}
    split = write_split(tmp_path / "caption", records=rows)
    prepare_reference(split, tmp_path / "ref", rules=rules, progress=lambda *told: counts.update([told[::2]]))
    assert list(counts.values()) == [1, 1]
    again, fresh = tmp_path / "ref/captions", prepare("fresh", "fresh-ref").folder / "captions"
    np.testing.assert_allclose(
        *(np.load(folder / "image_embeddings.npy") for folder in (again, fresh)), atol=1e-6
    )
    assert {**contents(again), "image_embeddings.npy": 0} == {**contents(fresh), "image_embeddings.npy": 0}


def test_prepare_resumes_and_both_engines_agree(java, tiny, paths, tmp_path):
    rules, whole, resumed = tiny(0), tmp_path / "whole", tmp_path / "resumed"
    prepare_captions(captioned(paths), whole, rules, skip=NO_SPICE)
    with pytest.raises(KilledError):
        prepare_captions(captioned(paths), resumed, rules, skip=NO_SPICE, progress=kill_at(8))
    counts = []
    prepare_captions(
        captioned(paths), resumed, rules, skip=NO_SPICE, progress=lambda *told: counts.append(told[1])
    )
    assert counts == [16, 18]
    assert contents(resumed) == contents(whole)
    # Random towers point apart, which would cut every score to 0.
    np.save(whole / "image_embeddings.npy", -np.load(whole / "image_embeddings.npy"))
    fast, audited = (score(CAPTIONS * 3, whole, rules, engine=engine) for engine in ("fast", "reference"))
    assert fast.any()
    np.testing.assert_allclose(fast, audited, atol=2e-6)


def test_weights_may_move_into_the_cache_but_never_change(java, tiny, paths, tmp_path, monkeypatch):
    rules = tiny(0, "moving.pt")
    prepare_captions(captioned(paths[:2]), tmp_path, rules, skip=NO_SPICE)
    expected = score_captions({0: "A dog."}, tmp_path, rules, skip=NO_SPICE).engines
    (tmp_path / "models").mkdir()
    monkeypatch.setattr("mumu_scoring.captions.image_text_model.cache_folder", lambda: tmp_path)
    Path(rules.clip.pretrained).rename(tmp_path / "models" / "moving.pt")
    assert score_captions({0: "A dog."}, tmp_path, rules, skip=NO_SPICE).engines == expected
    with pytest.raises(OrganizerError, match="not those that the reference was prepared with"):
        score(CAPTIONS[:2], tmp_path, tiny(1, "moving.pt"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_weights_in_torchscript_as_openai_publishes_them(tiny, tmp_path):
    model = load_model(tiny(0).clip)
    tree = torch.nn.Module()
    for name, value in {**model.network.state_dict(), "context_length": torch.tensor(77)}.items():
        *parents, leaf = name.split(".")
        module = tree
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, torch.nn.Module())
            module = getattr(module, parent)
        module.register_buffer(leaf, value)
    torch.jit.script(tree).save(tmp_path / "scripted.pt")
    assert (
        load_model(rules_for(model="tiny", pretrained=str(tmp_path / "scripted.pt")).clip).fingerprint
        == model.fingerprint
    )


def test_a_downloaded_tag_loads_from_the_cache_with_its_own_settings(tiny, tmp_path, monkeypatch):
    from_file = tiny(0).clip
    repository = tmp_path / "models--test--tiny"
    (repository / "snapshots/abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    (repository / "snapshots/abc/open_clip_pytorch_model.bin").symlink_to(from_file.pretrained)
    tag = {
        **open_clip.get_pretrained_cfg("ViT-B-32", "openai"),
        "hf_hub": "test/tiny/",
        "mean": (0.0, 0.0, 0.0),
    }
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "tiny", {"tagged": tag})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = load_model(rules_for(model="tiny", pretrained="tagged").clip)
    assert model.fingerprint == load_model(from_file).fingerprint
    assert not model._preprocess(Image.new("RGB", (8, 8))).any()


@pytest.mark.parametrize(
    ("clip", "message"),
    [
        ({"model": "ViT-B-32-quickgel"}, 'Did you mean "ViT-B-32-quickgelu"'),
        ({"pretrained": None}, "no tag of this model"),
        ({"pretrained": "missing.pt"}, "no tag of this model"),
        ({"model": "tiny", "pretrained": __file__}, "cannot be loaded"),
    ],
)
def test_a_model_that_cannot_be_had_is_an_error_and_never_random_weights(tiny, clip, message):
    with pytest.raises(OrganizerError, match=message):
        load_model(rules_for(**clip).clip)


def test_open_clip_weights_that_are_missing_or_under_another_name_are_an_error(tiny):
    rules = tiny(0, "edited.pt").clip
    weights = torch.load(rules.pretrained)
    for edited in (dict(list(weights.items())[:-1]), {f"wrapper.{key}": weights[key] for key in weights}):
        torch.save(edited, rules.pretrained)
        with pytest.raises(OrganizerError, match="cannot be loaded"):
            load_model(rules)


def test_a_missing_or_broken_image_is_named(java, tiny, paths, tmp_path):
    broken = tmp_path / "broken.png"
    with pytest.raises(MumuError, match=r"1 of them are missing, such as .*broken\.png"):
        prepare_captions(captioned([broken]), tmp_path / "out", tiny(0), skip=NO_SPICE)
    broken.write_bytes(paths[0].read_bytes()[:200])
    with pytest.raises(MumuError, match=r"Cannot read the image .*broken\.png"):
        prepare_captions(captioned([broken]), tmp_path / "out", tiny(0), skip=NO_SPICE)
