import json

import jsonschema
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mumu_scoring import load_rules, read_submission, validate_submission
from mumu_scoring.rules import rules_with
from mumu_scoring.submission.schema import json_schema
from tests.scoring.samples import box, document, good_document, prediction, write_json

IDS = ["007", "a1f0", "b2"]
GONE = object()
FIRST = ("predictions", 0)
DETECTION = (*FIRST, "detections", 0)


def changed(path, value):
    content = parent = good_document()
    for key in path[:-1]:
        parent = parent[key]
    if value is GONE:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return content


@pytest.fixture
def check(tmp_path):
    def run(content, image_ids=IDS, **options):
        return validate_submission(write_json(tmp_path / "p.json", content), image_ids=image_ids, **options)

    return run


def kinds(findings):
    return [finding.kind for finding in findings]


@pytest.mark.parametrize(
    ("path", "value", "kind", "words"),
    [
        (("schema_version",), "2.0", "schema_version", 'Write "1.0"'),
        (("schema_version",), 1.0, "file_schema_version_type", "not text"),
        (("model_info",), GONE, "file_model_info_missing", "model_info is missing"),
        (("model_info", "parameters_m"), 500.0001, "over_limit", "the limit is 500"),
        (("model_info", "peak_memory_gb"), 8.01, "over_limit", "the limit is 8"),
        (("model_info", "gflops_224"), 0, "not_positive", "above zero"),
        (("model_info", "gflops_224"), 10**400, "not_finite", "finite"),
        (("model_info", "gflops_224"), True, "model_info_gflops_224_type", "true, not a number"),
        (("predictions",), {}, "file_predictions_type", "not a list"),
        (("predictions",), [], "no_predictions", "empty"),
        (("predictions", 2), GONE, "missing_id", '"b2" has no prediction'),
        ((*FIRST, "image_id"), "007.jpg", "miswritten_id", 'should be "007"'),
        ((*FIRST, "image_id"), "7", "miswritten_id", 'should be "007"'),
        ((*FIRST, "tags", "event"), GONE, "tags_event_missing", "event is missing"),
        ((*FIRST, "tags", "event"), [1], "tags_event_type", "list of texts"),
        ((*FIRST, "tags", "quality"), ["blur", "blur"], "repeated_tag", "twice"),
        ((*FIRST, "tags", "scene"), ["Living Room"], "tag_spelling", 'Write "living_room"'),
        ((*FIRST, "tags", "scene"), ["wedding"], "tag_namespace", "belongs in event"),
        ((*FIRST, "tags", "scene"), ["kitchn"], "unknown_scene_tag", 'Did you mean "kitchen"'),
        ((*FIRST, "detections"), [box("dog", 0, 0, 9, 9, score=1)] * 301, "too_many_detections", "301"),
        ((*DETECTION, "label"), "Dog", "label_case", "lower-case"),
        ((*DETECTION, "label"), " ", "label_empty", "empty"),
        ((*DETECTION, "label"), "x" * 201, "label_length", "200"),
        ((*DETECTION, "score"), "0.9", "detection_score_type", "not a number"),
        ((*DETECTION, "score"), True, "detection_score_type", "not a number"),
        ((*DETECTION, "score"), 1.01, "score_range", "[0, 1]"),
        ((*DETECTION, "bbox_xyxy"), [50, 50, 20, 80], "box_order", "x, y, width, height"),
        ((*DETECTION, "bbox_xyxy"), [1, 2, 3], "detection_bbox_xyxy_type", "four numbers"),
        ((*FIRST, "caption"), "word " * 31, "caption_tokens", "31 tokens; the limit is 30"),
        ((*FIRST, "caption"), "x" * 301, "caption_characters", "301"),
        ((*FIRST, "caption"), "...", "caption_empty", "empty"),
        ((*FIRST, "caption"), "", "caption_empty", "empty"),
        ((*FIRST, "caption"), "一只狗", "caption_not_english", "English"),
        ((*FIRST, "caption"), "a\tdog", "caption_control", "U+0009"),
        ((*FIRST, "caption"), "a \ud83d dog", "lone_surrogate", '"007"'),
        *[
            ((*FIRST, "caption"), f"a dog{end}", "caption_lines", "one line")
            for end in "\r\n\v\f\x85\u2028\u2029"
        ],
    ],
)
def test_each_fault_is_named_alone(check, path, value, kind, words):
    validation = check(changed(path, value))
    assert kinds(validation.faults) == [kind]
    assert words in validation.report()
    assert validation.submission is None


@pytest.mark.parametrize(
    ("path", "value", "warnings"),
    [
        (("model_info", "parameters_m"), 500, []),
        (("model_info", "peak_memory_gb"), 8, []),
        ((*FIRST, "caption"), "word " * 30, []),
        ((*FIRST, "caption"), "x" * 300, []),
        ((*FIRST, "caption"), 'A sign: "NaN, Infinity]" 🐕 \\ud800', []),
        ((*FIRST, "detections"), [box("dog", 0, 0, 9, 9, score=0)] * 300, []),
        ((*DETECTION, "bbox_xyxy"), [5, 5, 5, 5], []),
        ((*DETECTION, "bbox_xyxy"), [-5, -5, 9000, 10**30], []),
        ((*DETECTION, "bbox_xyxy"), [0.1, 0.1, 0.5, 1], ["normalized_boxes"]),
        ((*FIRST, "caption"), "a 狗在沙发上", ["caption_script"]),
        ((*DETECTION, "mask"), {"counts": [1]}, ["unknown_key"]),
        ((*DETECTION, "label"), "dog\x00", ["label_control"]),
        (("team",), "x", ["unknown_key"]),
    ],
)
def test_legal_edge_cases(check, path, value, warnings):
    validation = check(changed(path, value))
    assert (kinds(validation.faults), kinds(validation.warnings)) == ([], warnings)


GOOD = json.dumps(good_document()).encode()


@pytest.mark.parametrize(
    ("content", "kind", "words"),
    [
        (GOOD.replace(b"0.9", b"NaN"), "nan_or_infinity", 'after the image_id "007"'),
        (GOOD.replace(b"0.9", b"-Infinity"), "nan_or_infinity", "Infinity"),
        (GOOD.replace(b'"score"', b'"extra": NaN, "score"'), "nan_or_infinity", "NaN"),
        (GOOD.replace(b"110", b"1e999"), "not_finite", "detections[0]"),
        (GOOD.replace(b"110", b"9" * 5000), "not_finite", "detections[0]"),
        (GOOD[:-40], "cut_short", "cut short"),
        (b"", "wrong_format", "empty"),
        (GOOD.replace(b"0.9", b"0.9,"), "not_json", "line 1, column"),
        (str(good_document()).encode(), "not_json", "JSON library"),
        (
            b"\n".join(json.dumps(row).encode() for row in good_document()["predictions"]),
            "wrong_format",
            "JSON Lines",
        ),
        (
            b'[{"image_id": 7, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 1}]',
            "wrong_format",
            "COCO result",
        ),
        (GOOD.replace(b'"score": 0.9', b'"score": 0.1, "score": 0.9'), "repeated_key", '"score"'),
        (GOOD.replace(b'"score": 0.9', b'"sc\\u006fre": 0.1, "score": 0.9'), "repeated_key", '"score"'),
        (
            GOOD.replace(b'"predictions"', b'"predictions": [], "predictions"'),
            "repeated_key",
            '"predictions"',
        ),
        (GOOD.replace(b'"gflops_224"', b'"gflops_224": 1, "gflops_224"'), "repeated_key", '"gflops_224"'),
        (GOOD.replace(b"\\u00e3", b"\xe3"), "encoding", "UTF-8"),
        (GOOD.replace(b'"b2"', b'"b2", "x": ' + b"[" * 40 + b"]" * 40), "nesting", "32"),
        (b'{"predictions": ' + b"[" * 10**6, "nesting", "32"),
        (b'{"predictions": [' + b"0," * 3 * 10**6 + b"0]}", "wrong_format", "not a list of images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_json(check, content, kind, words):
    validation = check(content)
    assert kinds(validation.faults)[0] == kind
    assert words in validation.report()


def test_ids(check):
    assert kinds(check(changed((*FIRST, "image_id"), 7)).faults) == [
        "prediction_image_id_type",
        "miswritten_id",
    ]
    assert kinds(check(changed((*FIRST, "image_id"), "b2")).faults) == ["repeated_id", "missing_id"]
    assert kinds(check(good_document(), ["007", "a1f0"]).faults) == ["unknown_id"]
    assert kinds(check(good_document(), ["x", "y", "z"]).faults) == ["wrong_split"]


def test_one_run_reports_every_kind_with_a_count(check):
    rows = [prediction(str(n), [box("Dog", 0, 0, 9, 9, score=float("nan"))], "word " * 34) for n in range(38)]
    validation = check(document(rows), None)
    counts = {fault.kind: fault.count for fault in validation.faults}
    assert counts == {"nan_or_infinity": 38, "caption_tokens": 38, "label_case": 38, "not_finite": 38}
    assert (
        'predictions[2] (image "2"): caption has 34 tokens; the limit is 30.\n  35 more'
        in validation.report()
    )


def test_size_limits(check):
    assert kinds(check(GOOD, rules=rules_with({"upload": {"predictions_gb": 1e-7}})).faults) == ["too_large"]
    assert kinds(check(changed((*FIRST, "caption"), "x" * 9 * 2**20)).faults) == ["too_large"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends_change_nothing(tmp_path, encoding):
    text = json.dumps(good_document(), indent=2, ensure_ascii=False, sort_keys=True).replace("\n", "\r\n")
    variant = read_submission(write_json(tmp_path / "variant.json", text.encode(encoding)))
    clean = read_submission(write_json(tmp_path / "clean.json", GOOD))
    assert list(variant.predictions()) == list(clean.predictions())


def paths_in(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield (*path, key)
        yield from paths_in(value[key], (*path, key))


BEYOND_THE_SCHEMA = {"repeated_id", "box_order", "caption_tokens", "caption_not_english", "caption_empty"}
VALUES = st.sampled_from(
    [GONE, None, True, -1, 0, 0.5, 1, 8, 501, "", " ", "1.0", "blur", "Dog", "a\n", [], {}]
)


@settings(max_examples=400)
@given(
    st.sampled_from(list(paths_in(good_document()))), VALUES | st.lists(st.sampled_from([3, "blur", "park"]))
)
def test_the_published_schema_agrees_with_the_validator(check, path, value):
    content = changed(path, value)
    faults = set(kinds(check(content, None).faults))
    if jsonschema.Draft202012Validator(json_schema(load_rules())).is_valid(content):
        assert faults <= BEYOND_THE_SCHEMA
    else:
        assert faults


@settings(max_examples=300)
@given(
    st.integers(0, len(GOOD)),
    st.integers(0, 6),
    st.binary(max_size=4) | st.text('{}[]",:\\u019e-', max_size=4),
)
def test_a_damaged_file_is_rejected_or_read_as_python_reads_it(check, start, length, patch):
    content = GOOD[:start] + (patch.encode() if isinstance(patch, str) else patch) + GOOD[start + length :]
    validation = check(content, None)
    if validation.ok:
        expected = json.loads(content)["predictions"]
        assert validation.submission.captions == [row["caption"] for row in expected]
        assert validation.submission.scores.tolist() == [
            d["score"] for row in expected for d in row["detections"]
        ]
    else:
        assert "Rejected" in validation.report()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b'{"a": NaN}', r"^JSON is malformed: .* \(byte 6\)$"),
        (b'{"a": [1', "truncated"),
        (b"{} {}", r"trailing characters \(byte 4\)"),
    ],
)
def test_msgspec_words_its_syntax_errors_as_the_reader_expects(text, words):
    with pytest.raises(msgspec.DecodeError, match=words):
        msgspec.json.decode(text)


def test_a_copy_of_the_predictions_under_another_key_is_only_a_warning(check):
    validation = check({"copy": good_document()["predictions"], **good_document()})
    assert validation.ok and len(validation.warnings) == 1


@pytest.mark.parametrize(
    ("limit", "change", "kind"),
    [
        ("columns.MAX_LABELS", [box(f"dog {n}", 0, 0, 9, 9, score=1) for n in range(60)], "too_many_labels"),
        (
            "validation._MAX_SPARE_VALUES",
            [box("dog", 0, 0, 9, 9, score=1, mask=[0] * 200)],
            "too_many_values",
        ),
    ],
)
def test_what_costs_time_without_bound_has_a_limit(check, monkeypatch, limit, change, kind):
    assert check(changed((*FIRST, "detections"), change)).ok
    monkeypatch.setattr(f"mumu_scoring.submission.{limit}", 50)
    assert check(good_document()).ok
    assert kinds(check(changed((*FIRST, "detections"), change)).faults) == [kind]


@pytest.mark.parametrize(("gflops", "faults"), [(9_999_999_999, []), (9_999_999_999.99999, ["over_limit"])])
def test_a_figure_must_fit_the_leaderboard(check, gflops, faults):
    assert kinds(check(changed(("model_info", "gflops_224"), gflops)).faults) == faults
